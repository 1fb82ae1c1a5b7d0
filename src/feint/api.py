"""The library's entry points."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from typing import Any

from torch import nn

from feint.attacks.bounded import BoundedAttack
from feint.evaluation import robustness
from feint.evaluation.session import Options
from feint.evaluation.results import Evaluation

Model = nn.Module | str | PathLike[str]
Attack = str | BoundedAttack | Callable


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | Sequence[float | str] = 8 / 255,
    norm: str = "linf",
    attacks: Attack | Sequence[Attack] | None = None,
    **options: Any,
) -> Evaluation:
    return robustness.evaluate(model, images, labels, eps, norm, attacks, Options(**options))
def minimize(model, images, labels=None, *, attack="auto", distance=None, steps=None, targeted=False, targets=None, confidence=0.0, mask=None, **options):
    from feint.evaluation import distance as d
    from feint.attacks import minimal
    return d.minimize(model, images, labels, d.Request(minimal.resolve(attack, steps), distance, targeted, targets, confidence, mask), Options(**options))
