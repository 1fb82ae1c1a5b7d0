"""A data set whose images are read on demand."""

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from feint.errors import FeintError

Label = int | str
MAX_MODEL_SIDE = 2048
_BATCH_VALUES, _DECODED_BYTES = 2**21, 2**30
_MOST_DECODERS = 8  # each may hold a gigabyte


@dataclass
class ImageSet:
    """Images by index, with labels as the source states them."""

    source: str
    count: int
    load: Callable[[int], Tensor]
    """One image, (C, H, W), as uint8 or as floats in [0, 1]."""
    stored: Callable[[int], bytes]
    """What identifies one image without decoding it."""
    name: Callable[[int], str] = str
    labels: Sequence[Label] | None = None
    targets: Sequence[Label] | None = None
    class_names: Sequence[str] = field(default_factory=tuple)
    """What whole-number labels stand for, where the source says."""
    first_label: int = 0
    encoded: bool = False
    gather: Callable[[list[int]], Tensor] | None = None
    """Several images at once, where that is faster than one by one."""

    def __len__(self) -> int:
        return self.count

    @cached_property
    def shape(self) -> torch.Size:
        shape = self.load(0).shape
        if shape[1] * shape[2] > MAX_MODEL_SIDE**2:
            raise FeintError(
                f"The image {self.name(0)} is {_size(shape)}, and Feint attacks at most "
                f"{MAX_MODEL_SIDE}x{MAX_MODEL_SIDE} pixels; give the model's size with --size."
            )
        return shape

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "ImageSet":
        """The same images after a change to each of their values."""
        load, gather = self.load, self.gather
        several = None if gather is None else lambda indices: change(gather(indices))
        return replace(self, load=lambda index: change(load(index)), gather=several)

    def read(self, indices: Iterable[int]) -> Tensor:
        """Floats in [0, 1] of shape (N, C, H, W)."""
        images = self.read_as_stored(indices)
        return images / 255 if images.dtype == torch.uint8 else images

    def read_as_stored(self, indices: Iterable[int]) -> Tensor:
        indices = list(indices)
        if self.gather:
            return self.gather(indices)
        # Pillow lets go of the interpreter lock, which pays once images are not tiny.
        if self.encoded and self.shape.numel() > 2**15 and len(indices) > 1:
            with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_DECODERS)) as decoders:
                images = list(decoders.map(self.load, indices))
        else:
            images = [self.load(index) for index in indices]
        for index, image in zip(indices, images, strict=True):
            if image.shape != self.shape:
                raise FeintError(
                    f"The image {self.name(index)} is {_size(image.shape)} but {self.name(0)} is "
                    f"{_size(self.shape)}; give the size that the model takes with --size."
                )
        return torch.stack(images)

    def batches(self, indices: Sequence[int], largest: int = 256) -> Iterator[Sequence[int]]:
        """The indices in runs whose pixels take a few megabytes."""
        size = max(1, min(largest, 256, _BATCH_VALUES // self.shape.numel()))
        return (indices[start : start + size] for start in range(0, len(indices), size))

    def fingerprint(self, count: int) -> str:
        """A hash of the first ``count`` images, how they are read, and their labels."""
        digest = hashlib.sha256(self.load(0).numpy().tobytes())
        for index in range(count):
            digest.update(self.stored(index))
        for column in (self.labels, self.targets):
            digest.update(repr(column and list(column[:count])).encode())
        return digest.hexdigest()


def decoded_once(decode: Callable[[int], Tensor]) -> Callable[[int], Tensor]:
    """Keeps 8-bit images in a temporary file while there is room: each stage reads them again."""
    spool, lock = Spool(), threading.Lock()
    places: dict[int, tuple[int, torch.Size]] = {}

    def load(index: int) -> Tensor:
        if index in places:
            place, shape = places[index]
            return torch.frombuffer(bytearray(spool[place]), dtype=torch.uint8).view(shape)
        image = decode(index)
        with lock:
            if spool.nbytes + image.nbytes <= _DECODED_BYTES:
                spool.append(image.numpy().tobytes())
                places[index] = len(spool) - 1, image.shape
        return image

    return load


class Spool:
    """Random access to a stream of records, through a temporary file that fills on demand."""

    def __init__(self, records: Iterable[bytes] = ()) -> None:
        self._records = iter(records)
        self._file = tempfile.SpooledTemporaryFile(2**24)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = [0]
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def nbytes(self) -> int:
        return self._offsets[-1]

    def append(self, record: bytes) -> None:
        with self._lock:
            self._file.seek(self.nbytes)
            self._offsets.append(self.nbytes + self._file.write(record))

    def __getitem__(self, index: int) -> bytes:
        with self._lock:
            while index >= len(self):
                self.append(next(self._records))
            self._file.seek(self._offsets[index])
            return self._file.read(self._offsets[index + 1] - self._offsets[index])


def _size(shape: torch.Size) -> str:
    return f"{shape[2]}x{shape[1]}"
