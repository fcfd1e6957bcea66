"""Reads a data set as it was saved: through torchvision, from an .npz file, or from a folder of images."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import require_memory

NAMED = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "svhn": "SVHN"}
_KEY_PAIRS = (("x", "y"), ("images", "labels"), ("data", "labels"), ("data", "target"), ("inputs", "targets"))
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    class_names: list[str] | None = None
    is_pixels: bool = False  # known to be 0-255 images with channels last


def read(
    source: str,
    split: str,
    *,
    root: str = "data",
    points: int | None = None,
    seed: int = 0,
    keys: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Split:
    """The "train" or "test" split, or a random `points` of it: files are often sorted by class."""
    path = Path(source)
    if source in NAMED:
        with ranks.first_goes_first():
            whole = _named(source, split, root)
    elif path.is_dir():
        return _folder(path, split, points, seed, classes)
    elif path.is_file():
        whole = _npz(path, split, keys)
    else:
        raise FileNotFoundError(f"{source} is neither a file, a folder, nor one of {', '.join(NAMED)}.")
    if whole.x.ndim < 2 or whole.y.shape[:1] != whole.x.shape[:1]:
        raise ValueError(f"{source} has inputs of shape {whole.x.shape} and labels of shape {whole.y.shape}.")
    chosen = _choose(len(whole.x), points, seed)
    return whole._replace(
        x=whole.x[chosen], y=whole.y[chosen], class_names=list(classes) if classes else whole.class_names
    )


def _choose(total: int, points: int | None, seed: int) -> np.ndarray | slice:
    if points is None or points >= total:
        return slice(None)
    return np.sort(np.random.default_rng(seed).permutation(total)[:points])


def _named(name: str, split: str, root: str) -> Split:
    from torchvision import datasets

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


def _npz(path: Path, split: str, keys: Sequence[str] | None) -> Split:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file. Save one with numpy.savez(path, x=x, y=y).")
    with np.load(path) as file:
        keys = keys or _array_names(path, file.files, split)
        if missing := [key for key in keys if key not in file.files]:
            raise ValueError(f"{path} has no array {missing[0]!r}; it holds {', '.join(file.files)}.")
        size = sum(file.zip.getinfo(f"{key}.npy").file_size for key in keys)
        require_memory(5 * size, torch.device("cpu"), f"Reading {path}", "Save a part of it.")
        return Split(file[keys[0]], file[keys[1]])


def _array_names(path: Path, names: list[str], split: str) -> list[str]:
    lower = {name.lower(): name for name in names}
    for pattern in (f"{{}}_{split}", f"{split}_{{}}", "{}"):
        for pair in _KEY_PAIRS:
            wanted = [pattern.format(part) for part in pair]
            if all(name in lower for name in wanted):
                return [lower[name] for name in wanted]
    raise ValueError(f"Which of {', '.join(names)} in {path} are the {split} inputs and labels? Pass --keys X Y.")


def _folder(path: Path, split: str, points: int | None, seed: int, classes: Sequence[str] | None) -> Split:
    path = path / split if (path / split).is_dir() else path
    names = sorted(entry.name for entry in path.iterdir() if entry.is_dir() and not _is_hidden(entry.name))
    if {"train", "test", "val"} & set(names):
        raise ValueError(f"{path} holds {', '.join(names)} but no {split}; name the folder that holds the classes.")
    if classes is None and all(name.isdecimal() for name in names) and names != sorted(names, key=int):
        raise ValueError(f"Are the classes in {path} in numeric or in alphabetical order? List them with --classes.")
    if unknown := set(names) - set(classes or names):
        raise ValueError(f"--classes lacks the folder {min(unknown)!r}.")
    order = list(classes or names)
    files = [(file, order.index(name)) for name in names for file in _images(path / name)]
    if not files:
        raise ValueError(f"{path} holds no images in one subfolder per class.")
    files = [files[i] for i in np.arange(len(files))[_choose(len(files), points, seed)]]
    first = _pixels(files[0][0])
    require_memory(5 * first.size * len(files), torch.device("cpu"), f"Reading {path}", "Pass --points.")
    x = np.empty((len(files), *first.shape), np.uint8)
    for row, (file, _) in enumerate(files):
        if (image := _pixels(file)).shape != first.shape:
            raise ValueError(f"{file} has size {image.shape[:2]} and {files[0][0]} has {first.shape[:2]}; resize them.")
        x[row] = image
    grey = (x[..., 0] == x[..., 1]).all() and (x[..., 0] == x[..., 2]).all()
    return Split(x[..., :1] if grey else x, np.array([label for _, label in files]), order, is_pixels=True)


def _images(folder: Path) -> list[Path]:
    visible = (file for file in folder.rglob("*") if not any(map(_is_hidden, file.relative_to(folder).parts)))
    return sorted(file for file in visible if file.suffix.lower() in _IMAGE_SUFFIXES)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def _pixels(file: Path) -> np.ndarray:
    with Image.open(file) as image:
        if image.mode.startswith(("I", "F")):
            raise ValueError(f"{file} has more than 8 bits per pixel; save such images in an .npz file.")
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
