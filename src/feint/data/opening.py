"""Works out which kind of data it was given."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from feint.data import official
from feint.data.arrays import from_array, from_dataset, from_npz
from feint.data.folders import from_files, from_folder, is_image, visible
from feint.data.images import ImageSet
from feint.data.labels import SPLITS, as_labels, find_key
from feint.data.reading import Reading
from feint.data.tables import from_csv
from feint.errors import FeintError, unknown

_SPLIT_NAMES = [name for names in SPLITS.values() for name in names]
_TABLES = (".csv", ".tsv")


def open_data(
    source: Any,
    labels: Any = None,
    split: str = "test",
    reading: Reading | None = None,
    limit: int | None = None,
) -> ImageSet:
    """Open a name, path, array, data set or loader. Images past ``limit`` may be left out."""
    reading = reading or Reading()
    if isinstance(source, Tensor | np.ndarray):
        return from_array(source, labels, reading)
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        if str(source) in official.NAMES and not path.exists():
            path = official.download(str(source), split)
        images = _from_path(path, split, reading, None if labels is not None else limit)
    elif hasattr(source, "__iter__") or hasattr(source, "__getitem__"):
        images = from_dataset(source, reading, None if labels is not None else limit)
    else:
        raise FeintError(f"Images cannot be read from a {type(source).__name__}.")
    if labels is not None:
        images.labels, images.first_label = as_labels(labels, len(images)), 0
    return images


def _from_path(path: Path, split: str, reading: Reading, limit: int | None) -> ImageSet:
    if not path.exists():
        raise FeintError(
            f"The data {path} does not exist; give a file, a folder, or one of "
            f"{', '.join(official.NAMES)}."
        )
    if images := official.from_official(path, split, reading):
        return images
    if path.is_dir():
        return _from_directory(path, split, reading, limit)
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        return from_csv(path, split, reading)
    if suffix == ".npz":
        return from_npz(path, split, reading, limit)
    if suffix == ".parquet":
        return _from_parquet([path], path, split, reading)
    if is_image(path):
        return from_files([path], path.parent, reading)
    raise FeintError(
        f"{path} is not an image, .csv, .parquet or .npz file; "
        "unpack an archive, or save a spreadsheet as CSV."
    )


def _from_directory(folder: Path, split: str, reading: Reading, limit: int | None) -> ImageSet:
    entries = visible(folder)
    if shards := sorted(folder.glob("[!.]*.parquet")) or sorted(folder.glob("data/[!.]*.parquet")):
        return _from_parquet(shards, folder, split, reading)
    tables = {entry.stem: entry for entry in entries if entry.suffix.lower() in _TABLES}
    subfolders = {entry.name: entry for entry in entries if entry.is_dir()}
    for parts in (tables, subfolders):
        if find_key(parts, [*_SPLIT_NAMES, split]):
            return _from_path(parts[_choose_split(list(parts), split)], split, reading, limit)
    if len(tables) > 1:
        raise FeintError(f"{folder} holds several CSV files; pass the one with the labels.")
    if tables:
        return from_csv(next(iter(tables.values())), split, reading)
    return from_folder(folder, reading)


def _from_parquet(shards: list[Path], source: Path, split: str, reading: Reading) -> ImageSet:
    from feint.data.parquet import from_parquet

    split_of = {shard: re.split(r"[-_.]", shard.name)[0] for shard in shards}
    if source.is_dir() and find_key(split_of.values(), [*_SPLIT_NAMES, split]):
        chosen = _choose_split(sorted(set(split_of.values())), split)
        shards = [shard for shard in shards if split_of[shard] == chosen]
    return from_parquet(shards, source, reading)


def _choose_split(present: list[str], split: str) -> str:
    chosen = find_key(present, SPLITS.get(split, (split,)))
    if chosen is None:
        raise unknown("split", split, present)
    return chosen
