"""Reads a data set as it was saved: through torchvision, from a file of arrays or a table, or from a folder."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
lazy from torchvision import datasets

from art_geometry.adapter.arrays import as_numeric
from art_geometry.loading import photos
from art_geometry.loading.split import Split
from art_geometry.loading.tables import read_csv
from art_geometry.loading.weights import read_tensors
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import require_memory

NAMED = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "svhn": "SVHN"}
_KEY_PAIRS = (("x", "y"), ("images", "labels"), ("data", "labels"), ("data", "target"), ("inputs", "targets"))
_TABLES, _TENSORS = (".csv", ".tsv"), (".pt", ".pth", ".safetensors")


class FileOptions(NamedTuple):
    """How to read a data file. `labels` is a table's column, or the file that holds the labels of one array."""

    keys: Sequence[str] | None = None
    labels: str | None = None
    no_labels: bool = False
    ids: str | None = None
    columns: Sequence[str] | None = None
    decimal: str | None = None
    classes: Sequence[str] = ()


def read(source: str, split: str, *, root: str = "data", points: int | None = None, seed: int = 0) -> Split:
    """The "train" or "test" split in memory, or a random `points` of it."""
    return decoded(find(source, split, root=root, points=points, seed=seed, file=FileOptions()))


def find(source: str, split: str, *, root: str, points: int | None, seed: int, file: FileOptions) -> Split:
    """As `read`, but a folder's photos stay on the disk."""
    path = Path(source)
    if source in NAMED:
        with ranks.first_goes_first():
            whole = _named(source, split, root)
    elif path.is_dir():
        whole = photos.listing(path, split, file.classes)
    elif path.is_file():
        whole = _file(path, split, file)
    else:
        raise FileNotFoundError(f"{source} is neither a file, a folder, nor one of {', '.join(NAMED)}.")
    if file.no_labels:
        whole = whole._replace(y=None, class_names=None)
    return whole.sample(points, seed)


def is_table(source: str | Path) -> bool:
    return Path(source).suffix.lower() in _TABLES


def decoded(split: Split) -> Split:
    return split._replace(x=photos.same_sized(split.x)) if photos.are_files(split.x) else split


def _file(path: Path, split: str, options: FileOptions) -> Split:
    if is_table(path):
        whole = read_csv(path, labels=options.labels, ids=options.ids, columns=options.columns, decimal=options.decimal)
    else:
        x, y = _arrays(path, split, options)
        y = _arrays(Path(options.labels), split, FileOptions(no_labels=True))[0] if options.labels else y
        whole = Split(as_numeric(x, str(path)), None if y is None else np.asarray(y))

    if whole.y is None and not options.no_labels:
        raise ValueError(
            f"Where are the labels of {path}? Pass --labels with their column or their file. Or pass --no-labels, to "
            "test whether the model's own decisions can be flipped."
        )
    if whole.x.ndim < 2 or not len(whole.x) or (whole.y is not None and whole.y.shape[:1] != whole.x.shape[:1]):
        raise ValueError(f"{path} has inputs of shape {whole.x.shape} and labels of shape {np.shape(whole.y)}.")
    return whole.with_named_labels() if whole.y is not None and whole.y.dtype.kind in "US" else whole


def _arrays(path: Path, split: str, options: FileOptions) -> tuple[Any, Any]:
    """The inputs, and the labels or None."""
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path, mmap_mode="r"), None
        except ValueError, EOFError:
            raise ValueError(f"{path} is damaged, or holds objects. Save an array of numbers or of str.") from None
    if path.suffix.lower() not in _TENSORS:
        return _npz(path, split, options)
    content = read_tensors(path, "Save the data with torch.save((x, y), path).")
    if isinstance(content, Mapping):
        x, y = _array_names(path, list(content), split, options)
        return content[x], content.get(y)
    return (content[0], content[1]) if isinstance(content, tuple | list) and len(content) == 2 else (content, None)


def _named(name: str, split: str, root: str) -> Split:

    try:
        if name == "svhn":
            svhn = datasets.SVHN(root, split, download=True)
            return Split(svhn.data.transpose(0, 2, 3, 1), svhn.labels, is_pixels=True)
        data = getattr(datasets, NAMED[name])(root, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not get {name} into {root!r}; pass an .npz file or an image folder instead. {error}"
        ) from None
    return Split(np.asarray(data.data), np.asarray(data.targets), list(data.classes), is_pixels=True)


def _npz(path: Path, split: str, options: FileOptions) -> tuple[np.ndarray, np.ndarray | None]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz, .npy, .pt or .csv file. Save one with numpy.savez(path, x=x, y=y).")
    with np.load(path) as file:
        x, y = _array_names(path, file.files, split, options)
        size = file.zip.getinfo(f"{x}.npy").file_size
        require_memory(5 * size, torch.device("cpu"), f"Reading {path}", "Save a part of it.")
        try:
            return file[x], None if y is None else file[y]
        except ValueError, zipfile.BadZipFile:
            raise ValueError(f"{path} is damaged, or holds objects. Save arrays of numbers or of str.") from None


def _array_names(path: Path, names: list[str], split: str, options: FileOptions) -> tuple[str, str | None]:
    if options.keys:
        if missing := [key for key in options.keys if key not in names]:
            raise ValueError(f"{path} has no array {missing[0]!r}; it holds {', '.join(names)}.")
        return options.keys[0], options.keys[1]
    if len(names) == 1:
        return names[0], None
    lower = {name.lower(): name for name in names}
    for pattern in (f"{{}}_{split}", f"{split}_{{}}", "{}"):
        for pair in _KEY_PAIRS:
            x, y = (pattern.format(part) for part in pair)
            if x in lower and y in lower:
                return lower[x], lower[y]
    raise ValueError(f"Which of {', '.join(names)} in {path} are the {split} inputs and labels? Pass --keys X Y.")
