"""CIFAR-10, CIFAR-100 and SVHN in the files that their authors publish."""

import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from feint.data.arrays import from_array
from feint.data.images import ImageSet
from feint.data.labels import CIFAR10
from feint.data.reading import Reading
from feint.errors import FeintError, one_line, unknown

NAMES = ("cifar10", "cifar100", "svhn")
_ARRAY_PARTS = {"_reconstruct", "ndarray", "dtype", "scalar", "_frombuffer"}


def download(name: str, split: str) -> Path:
    """The folder that holds this data set, fetched by torchvision the first time."""
    from torchvision import datasets
    from torchvision.datasets.utils import download_and_extract_archive, download_url

    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "feint"
    folder = Path(os.environ.get("FEINT_DATA", cache))
    try:
        if name == "svhn":
            if split not in datasets.SVHN.split_list:
                raise unknown("split", split, datasets.SVHN.split_list)
            url, file, md5 = datasets.SVHN.split_list[split]
            if not (folder / file).exists():
                download_url(url, folder, file, md5)
            return folder / file
        source = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        if not (folder / source.base_folder).exists():
            download_and_extract_archive(source.url, folder, md5=source.tgz_md5)
        return folder / source.base_folder
    except (OSError, RuntimeError) as error:
        raise FeintError(
            f"Could not download {name} ({one_line(error)}); if you have its files, "
            "pass their folder as the data."
        ) from None


def from_official(path: Path, split: str, reading: Reading) -> ImageSet | None:
    """The data set at or just under ``path``, if it is one of the three."""
    if path.suffix == ".mat":
        return _svhn(path, reading)
    found = [
        folder
        for folder in (path, path / "cifar-10-batches-py", path / "cifar-100-python")
        if (folder / "test_batch").is_file() or (folder / "meta").is_file()
    ]
    found += [file for file in [path / f"{split}_32x32.mat"] if file.is_file()]
    if len(found) > 1:
        raise FeintError(f"{path} holds several data sets; pass one, such as {found[0]}.")
    if not found:
        return None
    return _cifar(found[0], split, reading) if found[0].is_dir() else _svhn(found[0], reading)


def _cifar(folder: Path, split: str, reading: Reading) -> ImageSet:
    if split not in ("train", "test"):
        raise unknown("split", split, ("train", "test"))
    if (folder / "meta").is_file():
        parts, key = [_unpickle(folder / split)], "fine_labels"
        names = _unpickle(folder / "meta")["fine_label_names"]
    else:
        files = [f"data_batch_{n}" for n in range(1, 6)] if split == "train" else ["test_batch"]
        parts, key, names = [_unpickle(folder / file) for file in files], "labels", CIFAR10
    pixels = np.concatenate([part["data"] for part in parts]).reshape(-1, 3, 32, 32)
    images = from_array(pixels, [y for part in parts for y in part[key]], reading, str(folder))
    images.class_names = names
    return images


def _svhn(path: Path, reading: Reading) -> ImageSet:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        arrays = loadmat(path)
        # The files call the digit zero 10.
        return from_array(arrays["X"].transpose(3, 2, 0, 1), arrays["y"] % 10, reading, str(path))
    except (MatReadError, KeyError, ValueError, OSError) as error:
        raise FeintError(f"{path} is not an SVHN file: {one_line(error)}.") from None


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array_part = module.split(".")[0] == "numpy" and name in _ARRAY_PARTS
        if not is_array_part and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return _ArraysOnly(file, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError, OSError) as error:
        raise FeintError(f"{path} is not a CIFAR file: {one_line(error)}.") from None
