"""Rebuilds api.md from the docstrings, and the tables of results.md from benchmarks/results: python -m docs.build"""

import inspect
import re
from pathlib import Path

import art_geometry
from art_geometry import geometry
from docs.result_tables import TABLES

FOLDER = Path(__file__).parent


def signature(item):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name not in ("self", "unknown")]))


def prose(item):
    """A docstring as Markdown."""
    text = re.sub(r"\n {8}(?=\S)", " ", inspect.getdoc(item))
    text = re.sub(r"^ {4}(\S+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^(Args|Attributes):$", r"**\1**\n", text, flags=re.M)
    return re.sub(r"^(>>> .*)", r"```pycon\n\1\n```", text, flags=re.M | re.S)


def entry(name, item):
    parts = [f"## {name}"]
    is_warning = inspect.isclass(item) and issubclass(item, Warning)
    if not (is_warning or hasattr(item, "_repr_html_")):  # users receive these, and never construct them
        parts.append(f"`{name}{signature(item)}`")
    parts.append(prose(item))
    # The first class to inherit a method shows it.
    owners = [item, item.__base__] if name == "ATRMAttack" else [item] * inspect.isclass(item)
    for key in (key for owner in owners for key in vars(owner) if not key.startswith("_")):
        member = getattr(item, key)
        if isinstance(member, property) or (inspect.isroutine(member) and member.__doc__):
            call = "" if isinstance(member, property) else signature(member)
            parts += [f"### {name}.{key}", *[f"`{key}{call}`"] * bool(call), prose(member)]
    return "\n\n".join(parts)


def pages():
    items = {name: getattr(art_geometry, name) for name in art_geometry.__all__}
    items |= {f"geometry.{name}": getattr(geometry, name) for name in geometry.__all__}
    api = ["# API reference", "Built from the docstrings by `make docs`.", *(entry(*item) for item in items.items())]
    results = re.sub(
        r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{TABLES[match[2]]()}\n{match[3]}",
        (FOLDER / "results.md").read_text(),
        flags=re.S,
    )
    return {"api.md": "\n\n".join(api) + "\n", "results.md": results}


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text)
