"""Image files: one, a flat folder, or a folder for each class."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from feint.data.images import ImageSet, decoded_once
from feint.data.labels import as_labels
from feint.data.reading import MAX_FILE_BYTES, SUFFIXES, Reading
from feint.errors import FeintError

_COMPANIONS = (".txt", ".md", ".json", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".db", ".ini")


def visible(folder: Path) -> list[Path]:
    """A folder's entries in name order, less what operating systems leave behind."""
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith((".", "__MACOSX", "@eaDir"))]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def from_files(files: Sequence[Path], root: Path, reading: Reading) -> ImageSet:
    def name(index: int) -> str:
        return os.fsencode(os.path.relpath(files[index], root)).decode(errors="replace")

    def stored(index: int) -> bytes:
        if files[index].stat().st_size > MAX_FILE_BYTES:
            raise FeintError(f"The image {name(index)} is larger than 1 GiB, the limit.")
        return files[index].read_bytes()

    return ImageSet(
        str(root),
        len(files),
        load=decoded_once(lambda index: reading.decode(stored(index), name(index))),
        stored=stored,
        name=name,
        encoded=True,
    )


def from_folder(folder: Path, reading: Reading) -> ImageSet:
    entries = visible(folder)
    loose = [entry for entry in entries if is_image(entry) and not entry.is_dir()]
    classes = {entry.name: _files(entry) for entry in entries if entry.is_dir()}
    classes = {name: files for name, files in classes.items() if any(map(is_image, files))}
    if loose and classes:
        raise FeintError(
            f"{folder} holds both class folders and loose images such as {loose[0].name}; "
            "move those into a class folder or out of the way."
        )
    if loose:
        return from_files(_files(folder), folder, reading)
    if not classes:
        raise FeintError(f"There are no images in {folder}.")
    # Interleaved, so that the first few images cover every class.
    turns = zip_longest(*([(file, name) for file in files] for name, files in classes.items()))
    files, labels = zip(*(pair for turn in turns for pair in turn if pair), strict=True)
    images = from_files(files, folder, reading)
    images.labels = as_labels(labels, len(files))
    return images


def _files(folder: Path) -> list[Path]:
    """Everything that may be an image. What is not one is named when read, not dropped here."""
    found = []
    for entry in visible(folder):
        if entry.is_dir():
            found += _files(entry)
        elif entry.suffix.lower() not in _COMPANIONS and entry.stem not in ("LICENSE", "README"):
            found.append(entry)
    return found
