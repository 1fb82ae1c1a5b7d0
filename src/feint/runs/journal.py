"""The crash-safe record of a run in progress: one SQLite file for each worker."""

import errno
import io
import itertools
import json
import sqlite3
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.version import __version__

_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (stage TEXT, image INTEGER, record TEXT);
CREATE TABLE IF NOT EXISTS pixels (stage TEXT, image INTEGER, type TEXT, data BLOB);
CREATE TABLE IF NOT EXISTS live (stage TEXT, state BLOB);
CREATE UNIQUE INDEX IF NOT EXISTS record_key ON records (stage, image);
CREATE UNIQUE INDEX IF NOT EXISTS pixel_key ON pixels (stage, image);
"""
_BLOB_BYTES = 2**26  # SQLite takes at most a gigabyte in one

Record = dict[str, Any]


class Journal:
    """Writes to this worker's file and reads from all. Without a folder, the file is temporary."""

    def __init__(self, folder: Path | None = None, rank: int = 0) -> None:
        self.folder = folder
        self._name = f"worker-{rank}.sqlite"
        self._files: dict[str, sqlite3.Connection] = {}
        self.close = weakref.finalize(self, _close, self._files)
        with _as_os_error():
            self._own = self._open(self._name)

    def add(self, stage: str, index: int, record: Record, image: Tensor | None = None) -> None:
        with _as_os_error():
            if image is not None:
                pixels = image.cpu().numpy()
                row = stage, index, pixels.dtype.str, pixels.tobytes()
                self._own.execute("INSERT INTO pixels VALUES (?, ?, ?, ?)", row)
            text = json.dumps(record)
            self._own.execute("INSERT INTO records VALUES (?, ?, ?)", (stage, index, text))

    def commit(self, stage: str, live: dict[int, dict] | None) -> None:
        """Make the records durable, with the state of the images still under attack if given."""
        with _as_os_error():
            if live is not None:
                self._own.execute("DELETE FROM live")
            if live:
                torch.save(live, state := io.BytesIO())
                state.seek(0)
                while piece := state.read(_BLOB_BYTES):
                    self._own.execute("INSERT INTO live VALUES (?, ?)", (_tagged(stage), piece))
            self._own.commit()

    def records(self, stage: str) -> dict[int, Record]:
        files = self._query("SELECT image, record FROM records WHERE stage = ?", stage)
        return {index: json.loads(record) for index, record in sorted(itertools.chain(*files))}

    def live(self, stage: str, device: torch.device) -> dict[int, dict]:
        files = self._query("SELECT state FROM live WHERE stage = ? ORDER BY rowid", _tagged(stage))
        blobs = (b"".join(piece for (piece,) in rows) for rows in files if rows)
        states = [torch.load(io.BytesIO(blob), device, weights_only=True) for blob in blobs]
        return {index: saved for state in states for index, saved in state.items()}

    def image(self, stage: str, index: int) -> Tensor:
        """The stored pixels, flat."""
        query = "SELECT type, data FROM pixels WHERE stage = ? AND image = ?"
        rows = (row for file in self._files.values() for row in file.execute(query, (stage, index)))
        dtype, data = next(rows)
        return torch.from_numpy(np.frombuffer(data, dtype).copy())

    def _query(self, query: str, stage: str) -> list[list[tuple]]:
        """The rows of each worker's file."""
        with _as_os_error():
            for path in sorted(self.folder.glob("worker-*.sqlite")) if self.folder else ():
                if path.name not in self._files:
                    self._open(path.name)
            return [file.execute(query, (stage,)).fetchall() for file in self._files.values()]

    def _open(self, name: str) -> sqlite3.Connection:
        path = self.folder / name if self.folder else ""
        self._files[name] = file = sqlite3.connect(path, timeout=600, check_same_thread=False)
        file.executescript(_SCHEMA)
        return file


def _tagged(stage: str) -> str:
    """Another release's searches keep other state, so its live images start over."""
    return f"{stage} {__version__}"


def _close(files: dict[str, sqlite3.Connection]) -> None:
    for file in files.values():
        file.close()


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(errno.EIO, f"Could not record progress: {error}") from error


class KeptImages(Mapping[int, Tensor]):
    """The images that stages kept, as floats in [0, 1], read on demand."""

    def __init__(self, journal: Journal, stage_of: dict[int, str], shape: torch.Size) -> None:
        self._journal, self._stage_of, self._shape = journal, stage_of, shape

    def __getitem__(self, index: int) -> Tensor:
        image = self._journal.image(self._stage_of[index], index).view(self._shape)
        return image / 255 if image.dtype == torch.uint8 else image

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._stage_of))

    def __len__(self) -> int:
        return len(self._stage_of)
