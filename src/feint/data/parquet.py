"""Parquet files in the Hugging Face layout."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from feint.data.images import ImageSet, Spool, decoded_once
from feint.data.labels import IMAGE_KEYS, LABEL_KEYS, as_labels, find_key
from feint.data.reading import Reading
from feint.errors import FeintError, one_line


def from_parquet(paths: Sequence[Path], source: Path, reading: Reading) -> ImageSet:
    try:
        schema = pq.read_schema(paths[0])
        image_key, label_key = (find_key(schema.names, keys) for keys in (IMAGE_KEYS, LABEL_KEYS))
        if image_key is None:
            raise FeintError(f"{paths[0]} has no image column among {', '.join(schema.names)}.")
        count = sum(pq.read_metadata(path).num_rows for path in paths)
        labels = label_key and [label for path in paths for label in _column(path, label_key)]
    except pa.ArrowException as error:
        raise FeintError(f"{source} is not readable Parquet: {one_line(error)}.") from None
    if not count:
        raise FeintError(f"There are no images in {source}.")
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    spool = Spool(encoded for path in paths for encoded in _images(path, image_key))
    return ImageSet(
        str(source),
        count,
        load=decoded_once(lambda i: reading.decode(spool[i], f"in row {i} of {source}")),
        stored=spool.__getitem__,
        # The hub marks an unlabelled split with -1.
        labels=as_labels(labels, count) if labels and set(labels) != {-1} else None,
        class_names=info.get("features", {}).get(label_key, {}).get("names", ()),
        encoded=True,
    )


def _column(path: Path, key: str) -> Iterator:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        for batch in file.iter_batches(128, columns=[key], use_threads=False):
            yield from batch.column(0).to_pylist()


def _images(path: Path, key: str) -> Iterator[bytes]:
    try:
        for cell in _column(path, key):
            encoded = cell.get("bytes") if isinstance(cell, dict) else cell
            yield encoded if isinstance(encoded, bytes) else b""
    except pa.ArrowException as error:
        raise FeintError(f"{path} is damaged: {one_line(error)}.") from None
