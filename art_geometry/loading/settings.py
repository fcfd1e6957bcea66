"""The small JSON files that the command line takes."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from art_geometry.adapter.keywords import refuse_unknown
from art_geometry.geometry.constraints import Constraints

_CONSTRAINTS = [field.name for field in fields(Constraints)]


def read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f'{path} must hold one object, like {{"name": ...}}.')
    return content


def read_threat(path: str | None, grid: float | None) -> dict[str, Any]:
    """`columns`, `eps`, `mask` and `clip_values` if the file has them, and its other entries as `constraints`."""
    threat = read_json(path) if path else {}
    refuse_unknown(threat, ["columns", "eps", "mask", "clip_values", *_CONSTRAINTS], str(path))
    rules: dict[str, Any] = {name: threat.pop(name) for name in _CONSTRAINTS if name in threat}
    if grid is not None:
        rules["grid"] = grid
    return threat | ({"constraints": Constraints(**rules)} if rules else {})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"it has {max(keys, key=keys.count)!r} twice")
    return dict(pairs)
