"""The terms in which an attack is written.

An attack on one image is a *plan*: a generator that yields waves of attempts and is sent their
outcomes. A *search* advances the attempts of many images as one batch.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from feint.engine.assembly import Engine
from feint.engine.rows import COUNTS, Rows

Generators = Iterator[np.random.Generator]
"""One for each row, made on demand."""


@dataclass(eq=False)
class Case:
    """One image under attack."""

    index: int
    image: Tensor
    label: int
    """The class to leave or, for a targeted attack, to reach."""
    key: tuple[int, ...]
    """Seeds all its randomness."""
    mask: Tensor | None = None
    adversarial: Tensor | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))

    @property
    def result(self) -> Tensor:
        return self.image if self.adversarial is None else self.adversarial

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.key)


class Search:
    """An algorithm that advances many attempts at once. Equal searches share a batch.

    Rows begin with ``clean``, ``label``, ``step``, ``done``, ``hit``, the pass counts and the
    attempt's own fields. A row ends after its ``steps``, or when ``done`` is set. Setting ``hit``
    ends the whole image, with ``best`` as its adversarial example.
    """

    keeps: ClassVar[tuple[str, ...]] = ()
    """The columns that a plan gets back."""
    reports: ClassVar[tuple[str, ...]] = ()
    """The columns that are noted on the image after a hit."""
    replayable: ClassVar[bool] = True
    """A step depends on nothing but its rows, so a GPU may pad them and replay its kernels."""

    def start(self, rows: Rows, rngs: Generators) -> None:
        """Add the search's own columns."""

    def step(self, rows: Rows, engine: Engine) -> None:
        raise NotImplementedError

    def settle(self, rows: Rows, engine: Engine) -> None:
        """Called when the host looks at the rows, which is the time to verify."""


class Attempt:
    def __init__(self, search: Search, steps: int, **fields: Tensor | float) -> None:
        self.search, self.steps, self.fields = search, steps, fields


Outcome = SimpleNamespace
Plan = Generator[list[Attempt], list[Outcome], None]
