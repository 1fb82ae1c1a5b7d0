"""Images that come as numbers: tensors, arrays, data sets, loaders and ``.npz`` files."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from feint.data.images import ImageSet, Label, Spool
from feint.data.labels import IMAGE_KEYS, LABEL_KEYS, SPLITS, as_labels, find_key
from feint.data.reading import MAX_PIXELS, Reading
from feint.errors import FeintError, one_line
from feint.geometry.pictures import from_picture

MAX_ARCHIVE_BYTES = 64 * 2**30
_CHUNK_BYTES = 2**24


def from_array(images: Any, labels: Any, reading: Reading, source: str = "tensor") -> ImageSet:
    pixels = _as_batch(images)
    if not len(pixels):
        raise FeintError("There are no images.")
    finish = _finisher(pixels.dtype, _extremes(pixels), reading)
    fits = reading.size in (None, pixels.shape[2:])
    return ImageSet(
        source,
        len(pixels),
        gather=(lambda indices: finish(pixels[indices].cpu()).contiguous()) if fits else None,
        load=lambda index: finish(pixels[index].cpu()),
        stored=lambda index: pixels[index].cpu().numpy().tobytes(),
        labels=as_labels(labels, len(pixels)),
    )


def from_dataset(dataset: Any, reading: Reading, limit: int | None) -> ImageSet:
    """Read a data set or loader once, so that shuffling and augmentation cannot change it later."""
    labels: list[Label] = []

    def images() -> Iterator[Tensor]:
        for image, label in islice(_examples(dataset, reading), limit):
            labels.extend(as_labels(label, 1) or [])
            yield image[None]

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        spooled = _spooled(images(), reading, type(dataset).__name__)
    spooled.labels = as_labels(labels or None, len(spooled))
    return spooled


def from_npz(path: Path, split: str, reading: Reading, limit: int | None) -> ImageSet:
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES:
                raise FeintError(f"{path} unpacks to more than 64 GiB, the limit.")
            image_key, label_key = (
                find_key(arrays.files, _split_keys(keys, split))
                for keys in (IMAGE_KEYS, LABEL_KEYS)
            )
            if image_key is None or (label_key is None and len(arrays.files) > 1):
                raise FeintError(
                    f"{path} holds {', '.join(arrays.files)}; name its arrays images and labels."
                )
            with archive.open(f"{image_key}.npy") as member:
                count, chunks = _npy_chunks(member, limit)
                spooled = _spooled(chunks, reading, str(path))
            labels = as_labels(arrays[label_key], count) if label_key else None
    except FeintError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise FeintError(f"{path} is not a readable .npz file: {one_line(error)}.") from None
    spooled.labels = labels and labels[: len(spooled)]
    return spooled


def _split_keys(keys: Iterable[str], split: str) -> list[str]:
    names = SPLITS.get(split, (split,))
    return [*(k for key in keys for s in names for k in (key + s, s + key)), *keys]


def _npy_chunks(file: Any, limit: int | None) -> tuple[int, Iterator[Tensor]]:
    version = np.lib.format.read_magic(file)
    read_header = getattr(np.lib.format, f"read_array_header_{version[0]}_0")
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject or len(shape) not in (3, 4) or math.prod(shape[1:]) > 3 * MAX_PIXELS:
        raise ValueError(f"its images are an array of {dtype} with shape {shape}")

    def chunks() -> Iterator[Tensor]:
        image_bytes = math.prod(shape[1:]) * dtype.itemsize
        wanted = shape[0] if by_column else min(shape[0], limit or shape[0])
        step = wanted if by_column else max(1, _CHUNK_BYTES // image_bytes)
        for start in range(0, wanted, step):
            count = min(step, wanted - start)
            flat = np.frombuffer(bytearray(file.read(count * image_bytes)), dtype)
            chunk = flat.reshape(count, *shape[1:], order="F" if by_column else "C")
            yield _as_batch(chunk[:, None] if chunk.ndim == 3 else chunk)

    return shape[0], chunks()


def _spooled(batches: Iterable[Tensor], reading: Reading, source: str) -> ImageSet:
    spool, shapes, extremes, dtype = Spool(), [], None, torch.uint8
    for batch in batches:
        dtype = batch.dtype
        extremes = _extremes(batch, extremes)
        for image in batch:
            spool.append(image.cpu().numpy().tobytes())
            shapes.append(image.shape)
    if extremes is None:
        raise FeintError(f"There are no images in {source}.")
    finish = _finisher(dtype, extremes, reading)

    def load(index: int) -> Tensor:
        return finish(torch.frombuffer(bytearray(spool[index]), dtype=dtype).view(shapes[index]))

    return ImageSet(source, len(shapes), load, stored=spool.__getitem__)


def _examples(dataset: Any, reading: Reading) -> Iterator[tuple[Tensor, Any]]:
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    for item in (dataset[index] for index in range(len(dataset))) if indexed else dataset:
        image, label = _image_and_label(item)
        if isinstance(image, Image.Image):
            yield from_picture(reading.fit(image)), label
        elif isinstance(dataset, DataLoader) or getattr(image, "ndim", 0) == 4:
            batch = _as_batch(image)
            yield from zip_longest(batch, as_labels(label, len(batch)) or ())
        else:
            yield _as_batch(_as_tensor(image)[None])[0], label


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image_key, label_key = (find_key(item, keys) for keys in (IMAGE_KEYS, LABEL_KEYS))
        if image_key is None:
            raise FeintError(f"The data set's items have no 'image' among {', '.join(item)}.")
        return item[image_key], item.get(label_key)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _as_tensor(images: Any) -> Tensor:
    if isinstance(images, Tensor):
        return images.detach()
    if not isinstance(images, np.ndarray):
        raise FeintError(f"Images must be tensors or arrays, not {type(images).__name__}.")
    unusable = not images.flags.writeable or min(images.strides, default=0) < 0
    return torch.from_numpy(images.copy() if unusable else images)


def _as_batch(images: Any) -> Tensor:
    batch = _as_tensor(images)
    if batch.ndim != 4:
        raise FeintError(
            f"Images must have shape (N, C, H, W), not {tuple(batch.shape)}; "
            "for a single image pass images[None]."
        )
    if batch.shape[1] not in (1, 3) and batch.shape[3] in (1, 3):
        batch = batch.permute(0, 3, 1, 2)
    if batch.is_floating_point():
        return batch.float()
    if batch.dtype != torch.uint8:
        raise FeintError(f"Images must be floats in [0, 1] or uint8, not {batch.dtype}.")
    return batch


def _extremes(batch: Tensor, so_far: Tensor | None = None) -> Tensor:
    """Each channel's lowest and highest value: (2, C)."""
    ends = torch.stack([batch.amin((0, 2, 3)), batch.amax((0, 2, 3))]).cpu()
    if so_far is None or so_far.shape != ends.shape:
        return ends
    return torch.stack(torch.cat([ends, so_far]).aminmax(dim=0))


def _finisher(dtype: torch.dtype, extremes: Tensor, reading: Reading) -> Callable[[Tensor], Tensor]:
    if dtype == torch.uint8:
        return reading.fit_pixels
    to_unit = reading.to_unit_range(extremes)
    return lambda image: reading.fit_pixels(to_unit(image))
