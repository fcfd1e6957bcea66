"""Brings the content of an older file to today's format."""

from typing import Any

import numpy as np


def upgraded(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    if content["version"] == 1 and kind == "report":
        return _report_from_version_1(content)
    if content["version"] == 1 and kind == "curve":
        return content | {"reports": [_report_from_version_1(report) for report in content["reports"]]}
    return content


def _report_from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 recorded no confidences, no provenance, and of the threat model only its norm and largest radius."""
    return content | {
        "ids": list(map(str, range(len(content["labels"])))),
        "gallery_examples": content["x_adv"][np.array(content["gallery"], np.int64)],
        "gallery_confidences": np.full((len(content["gallery"]), 2), np.nan),
        "changed_cells": [],
        "progress": [],
        "proved": None,
        "threat": {},
        "provenance": {},
    }
