"""From the names of folders and labels to a model's own classes."""

import difflib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from art_geometry.loading.split import Split


class Classes:
    """A model's classes. Each of `aliases` lists the other names of one, such as synonyms and a WordNet synset."""

    def __init__(self, names: Sequence[str], aliases: Sequence[Sequence[str]] | None = None) -> None:
        self.names = list(names)
        self._by_alias: dict[str, set[int]] = defaultdict(set)
        for position, name in enumerate(self.names):
            for alias in (name, *(aliases[position] if aliases else ())):
                self._by_alias[_plain(alias)].add(position)

    @classmethod
    def or_numbers(cls, names: Sequence[str] | None, count: int) -> Classes:
        return cls(names or [str(position) for position in range(count)])

    def index(self, name: str) -> int:
        if self.names.count(name) == 1:
            return self.names.index(name)
        found = sorted(self._by_alias.get(_plain(name), ()))
        if len(found) == 1:
            return found[0]
        if not found and name.isdecimal() and int(name) < len(self.names):
            return int(name)
        close = difflib.get_close_matches(_plain(name), self._by_alias, 3)
        options = found or [position for alias in close for position in sorted(self._by_alias[alias])]
        listed = ", ".join(f"{position} ({self.names[position]})" for position in dict.fromkeys(options))
        example = json.dumps({name: 0}, ensure_ascii=False)
        raise ValueError(
            f"Which of the model's classes is {name!r}?{f' It could be {listed}.' * bool(options)} Rename it, list "
            f"the classes with --classes, or pass --class-map with a JSON file like {example}."
        )


def in_model_classes(split: Split, count: int, classes: Classes | None, class_map: Mapping[str, Any] | None) -> Split:
    """`split` with labels that index the model's `count` classes, and with the names of those if they are known."""
    if classes is not None and len(classes.names) != count:
        raise ValueError(f"--classes lists {len(classes.names)} classes, and the model has {count}. List them all.")
    if split.y is not None and split.class_names is None and class_map:
        split = split._replace(y=split.y.astype(np.int64)).with_named_labels()
    found = split.class_names
    if found is None:
        return split._replace(class_names=None if classes is None else classes.names)
    numbered = all(name.isdecimal() for name in found)

    if classes is None and not class_map:
        if split.in_model_order and len(found) == count:
            if numbered and found != sorted(found, key=int):
                raise ValueError("Are the classes in numeric or in alphabetical order? List them with --classes.")
            return split
        if not numbered:
            raise ValueError(
                f"The data has {len(found)} classes, such as {found[0]!r}, and the model {count}. List all of the "
                "model's, in its order, with --classes, or pass --class-map."
            )

    known = classes or Classes.or_numbers(None, count)
    positions = [known.index(str((class_map or {}).get(name, name))) for name in found]
    given = {} if classes else dict(zip(positions, found, strict=True))
    names = [given.get(position, name) for position, name in enumerate(known.names)]
    return split._replace(y=np.array(positions)[split.y], class_names=names)


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())
