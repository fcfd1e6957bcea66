"""Folders of photos, with one subfolder per class."""

import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from art_geometry.loading.split import Split
from art_geometry.runtime.chunks import require_memory

MOST_PIXELS = 80_000_000
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".jp2"),
}
_SPLIT_NAMES = {"train": {"train", "training"}, "test": {"test", "testing", "val", "valid", "validation"}}

type Transform = Callable[[Image.Image], Any]


class Photos(Dataset):
    """Files, or bytes with channels last, each read and put through `transform` when it is needed."""

    def __init__(self, images: np.ndarray, transform: Transform, labels: np.ndarray | None = None) -> None:
        self._images, self._transform, self._labels = images, transform, labels

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        saved = self._images[index]
        image = read(saved) if isinstance(saved, Path) else Image.fromarray(saved.squeeze()).convert("RGB")
        x = np.asarray(self._transform(image))
        return (x,) if self._labels is None else (x, self._labels[index])

    def stacked(self) -> np.ndarray:
        first = self[0][0]
        require_memory(5 * first.size * len(self), torch.device("cpu"), "Reading the photos", "Pass --points.")
        x = np.empty((len(self), *first.shape), first.dtype)
        for row in range(len(self)):
            if (image := self[row][0]).shape != first.shape:
                raise ValueError(
                    f"{self._images[row]} has size {image.shape[:2]} and {self._images[0]} has {first.shape[:2]}. "
                    "Pass the model's size, like --input-shape 3 224 224, to have them resized and cropped."
                )
            x[row] = image
        return x


def listing(path: Path, split: str, classes: Collection[str]) -> Split:
    """The files of the "train" or "test" split. A folder with no subfolders has no labels."""
    path = _split_folder(path, split, classes)
    folders = _subfolders(path)
    names = [folder.name for folder in folders]
    entries = [*sorted(path.iterdir()), *(entry for folder in folders for entry in sorted(folder.rglob("*")))]
    visible = [entry for entry in entries if entry.is_file() and _is_visible(entry.relative_to(path))]
    files = [file for file in visible if file.suffix.lower() in _SUFFIXES and not (names and file.parent == path)]
    if not files:
        raise ValueError(f"{path} holds no images{' in its subfolders' * bool(names)}.")
    if skipped := sorted(set(visible) - set(files)):
        warnings.warn(
            f"Files that are not a class's images, like {skipped[0]}, were skipped: {len(skipped)}.", stacklevel=2
        )
    ids = [file.relative_to(path) for file in files]
    labels = np.searchsorted(names, [name.parts[0] for name in ids]) if names else None
    return Split(np.array(files), labels, names or None, is_pixels=True, ids=np.array([n.as_posix() for n in ids]))


def are_files(images: Any) -> bool:
    return isinstance(images, np.ndarray) and isinstance(images.flat[0], Path)


def same_sized(files: np.ndarray) -> np.ndarray:
    """As bytes with channels last, and with one channel if all are grey."""
    x = Photos(files, np.asarray).stacked()
    is_grey = (x[..., 0] == x[..., 1]).all() and (x[..., 0] == x[..., 2]).all()
    return x[..., :1] if is_grey else x


def read(file: Path) -> Image.Image:
    """Upright, in RGB."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(file)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if image.mode.startswith(("I", "F")):
                raise ValueError(f"{file} has more than 8 bits per pixel; save such images in an .npz file.")
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        raise ValueError(f"{file} is over the limit of {MOST_PIXELS // 10**6} megapixels. Shrink it.") from None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{file} is damaged or is not an image: {error}") from None


def _split_folder(path: Path, split: str, classes: Collection[str]) -> Path:
    folders = _subfolders(path)
    if all(folder.name in classes for folder in folders):
        return path
    names = ", ".join(folder.name for folder in folders)
    wanted = [folder for folder in folders if folder.name.lower() == split]
    wanted = wanted or [folder for folder in folders if folder.name.lower() in _SPLIT_NAMES[split]]
    if len(wanted) == 1:
        return wanted[0]
    contents = [{inner.name for inner in _subfolders(folder)} for folder in folders]
    share_classes = len(contents) > 1 and len(set.intersection(*contents)) > 1
    if share_classes or any(folder.name.lower() in set.union(*_SPLIT_NAMES.values()) for folder in folders):
        raise ValueError(f"Are {names} in {path} splits or classes? Name a split with --data, or list the --classes.")
    return path


def _subfolders(path: Path) -> list[Path]:
    return sorted(entry for entry in path.iterdir() if entry.is_dir() and _is_visible(Path(entry.name)))


def _is_visible(relative: Path) -> bool:
    return not any(part.startswith((".", "__")) for part in relative.parts)
