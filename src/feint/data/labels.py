"""From labels as a source states them to the model's class indices."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from feint.data.images import ImageSet, Label
from feint.errors import FeintError

IMAGE_KEYS = ("image", "images", "img", "pixel_values", "x", "data", "arr_0")
LABEL_KEYS = ["label", "labels", "true_label", "fine_label", "class", "class_id", "class_name"]
LABEL_KEYS += ["category", "y", "target", "targets", "arr_1"]
SPLITS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def find_key(present: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first wanted key that is present, whatever its case and punctuation."""
    spellings = {_plain(key): key for key in present}
    return next((spellings[_plain(key)] for key in wanted if _plain(key) in spellings), None)


def as_labels(values: Any, count: int) -> list[Label] | None:
    """One label per image, with numbers as ints, however they were stored."""
    if values is None:
        return None
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if array.ndim == 2 and array.shape[1] > 1 and (np.isin(array, (0, 1)).all()):
        if not (array.sum(1) == 1).all():
            raise FeintError("Each image needs exactly one label, but some rows are not one-hot.")
        array = array.argmax(1)
    if array.size != count:
        raise FeintError(f"There are {count} images but {array.size} labels.")
    labels = array.ravel().tolist()
    if array.dtype.kind in "iub":
        return [int(label) for label in labels]
    if all(map(_is_whole, labels)):
        return [int(float(str(label).replace(",", "."))) for label in labels]
    if array.dtype.kind == "f" or None in labels:
        raise FeintError("Labels must be whole numbers or class names, and none may be missing.")
    return [str(label).strip() for label in labels]


@dataclass(frozen=True)
class Labels:
    """Class indices for the images of a data set. ``true`` is None where it has no labels."""

    true: np.ndarray | None
    targets: np.ndarray | None
    names: Sequence[str]
    order_assumed: bool = False
    """The model names no classes, so they were taken to be in alphabetical order."""


def resolve_labels(
    data: ImageSet, classes: int | None, model_names: Sequence[str] = (), offset: int = 0
) -> Labels:
    """Map the labels to a model's ``classes`` outputs, or number them if there is no model yet."""
    columns = [column for column in (data.labels, data.targets) if column is not None]
    stated = sorted({label for column in columns for label in column}, key=str)
    numeric = all(isinstance(label, int) for label in stated)
    if not numeric and any(isinstance(label, int) for label in stated):
        raise FeintError("Give the labels and the target classes both by name or both by number.")
    if model_names and classes not in (None, len(model_names)):
        raise FeintError(f"The model has {classes} classes but {len(model_names)} class names.")
    names, assumed = model_names or (), False
    if numeric:
        index_of = _number_numeric(data, [int(x) for x in stated], classes, model_names, offset)
        if not names and len(data.class_names) == (classes or len(data.class_names)):
            names = data.class_names
    else:
        texts = [str(label) for label in stated]
        if not names and classes == len(CIFAR10) and set(map(_plain, texts)) <= set(CIFAR10):
            names = CIFAR10
        elif not names and classes in (None, len(texts)):
            _check_own_names(texts)
            names, assumed = texts, classes is not None
        index_of = _match_names(texts, names, classes)
    true, targets = (
        None if column is None else np.array([index_of[label] for label in column], dtype=np.int64)
        for column in (data.labels, data.targets)
    )
    return Labels(true, targets, names or (_imagenet()[1] if classes == 1000 else ()), assumed)


def class_indices(stated: Sequence[Label], classes: int, names: Sequence[str]) -> np.ndarray:
    """For classes that the caller gives by the model's own numbers or names."""
    texts = [label for label in stated if isinstance(label, str)]
    index_of = _match_names(texts, names, classes) if texts else {}
    indices = np.array([index_of.get(label, label) for label in stated], dtype=np.int64)
    if len(outside := indices[(indices < 0) | (indices >= classes)]):
        raise FeintError(f"There is no class {outside[0]}; they run from 0 to {classes - 1}.")
    return indices


def _number_numeric(
    data: ImageSet, stated: list[int], classes: int | None, model_names: Sequence[str], offset: int
) -> dict[Label, int]:
    shift = offset - data.first_label
    own = data.class_names
    if own and classes and stated and min(stated) >= 0 and not all(map(str.isdecimal, own)):
        try:
            by_name = _match_names(own, model_names, classes)
            return {label: by_name[own[label]] for label in stated}
        except FeintError:
            if len(own) != classes:  # its numbers are plainly not the model's
                raise
    if stated and (min(stated) + shift < 0 or max(stated) + shift >= (classes or 2**20)):
        low, high = min(stated) + shift, max(stated) + shift
        fix = -low if low < 0 else (classes or 0) - 1 - high
        fits = abs(fix) == 1 and low + fix >= 0 and high + fix < (classes or 2**20)
        raise FeintError(
            f"The labels run from {low} to {high} but classes are numbered from 0"
            + (f" to {classes - 1}" if classes else "")
            + (f"; --label-offset {offset + fix} would make them fit." if fits else ".")
        )
    return {label: label + shift for label in stated}


def _is_whole(label: object) -> bool:
    match = re.fullmatch(r"[+-]?\d{1,9}([.,]0*|([.,]\d+)?E\+0\d)?", str(label).strip())
    return match is not None and float(match[0].replace(",", ".")).is_integer()


def _check_own_names(names: list[str]) -> None:
    """Names that are about to become classes must not be slips of the pen."""
    words = [name for name in names if not _is_whole(name)]
    spellings = Counter(map(_plain, names))
    twins = sorted((name for name in names if spellings[_plain(name)] > 1), key=_plain)
    if len(words) < len(names) / 2:
        problem = f"Most labels are numbers, but {words[0]!r} is not"
    elif twins:
        problem = f"The labels {twins[0]!r} and {twins[1]!r} differ only in how they are written"
    else:
        return
    raise FeintError(f"{problem}; mend that, or list the classes in a file given with --classes.")


def _match_names(
    stated: Sequence[str], names: Sequence[str], classes: int | None
) -> dict[Label, int]:
    vocabularies = [names, *(_imagenet() if classes == 1000 else ())]
    uses = Counter(names)
    exact = {name: index for index, name in enumerate(names) if uses[name] == 1}
    spelt: dict[str, set[int]] = {}
    for vocabulary in vocabularies:
        for index, name in enumerate(vocabulary):
            for synonym in (name, *name.split(",")):
                spelt.setdefault(_plain(synonym), set()).add(index)
    index_of: dict[Label, int] = {}
    for name in stated:
        found = {exact[name]} if name in exact else spelt.get(_plain(name), set())
        if len(found) > 1:
            options = " or ".join(map(str, sorted(found)))
            raise FeintError(f"The class {name!r} could be {options}; use its number instead.")
        if not found:
            raise FeintError(
                f"The class {name!r} matches none of the model's {classes} classes; use class "
                "numbers, or list the model's class names in a file given with --classes."
            )
        index_of[name] = min(found)
    return index_of


def _imagenet() -> tuple[list[str], list[str]]:
    """The WordNet ids and the descriptions of ImageNet's classes."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return info.label_names(), info.label_descriptions()


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", str(name).casefold())
