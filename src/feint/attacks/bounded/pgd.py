"""Projected gradient ascent, and the three baselines that are just that with different losses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from feint.attacks import losses
from feint.attacks.bounded.base import Arena, BallSearch, BoundedAttack, growing_waves
from feint.engine import Attempt, Case, Engine, Generators, Plan, Rows
from feint.engine.oracle import Loss
from feint.engine.taps import LOGITS
from feint.geometry.batch import dot
from feint.geometry.threat import Threat
from feint.settings import within

_CAUTION = 0.8


@dataclass(frozen=True)
class Projected(BallSearch):
    """Steps of a fixed size, with every point scored, the last one too."""

    loss: Loss
    step_size: float
    layer: str = LOGITS
    random_start: bool = True

    def attempt(self, steps: int, **fields: Tensor | float) -> Attempt:
        return Attempt(self, steps + 1, **fields)

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.point = self.random_points(rows, rngs) if self.random_start else rows.clean
        rows.last_loss, rows.promised = rows.full(-torch.inf), rows.full(1.0)

    def step(self, rows: Rows, engine: Engine) -> None:
        moving = rows.step < rows.steps - 1
        slope = engine.oracle.gradient_where(moving, rows, rows.point, self.loss, self.layer)
        margin = self.observe(rows, rows.point, slope.logits)
        point = self.threat.advance(rows.point, slope.gradient, self.step_size, rows.clean)
        if self.loss in (losses.cross_entropy, losses.negative_margin):
            # Trust the gradient's promise as far as the last one was kept.
            kept = ((slope.loss - rows.last_loss) / rows.promised).clamp(0, 1)
            rows.last_loss, rows.promised = slope.loss, dot(slope.gradient, point - rows.point)
            self.foresee(rows, point, margin - _CAUTION * kept * rows.promised)
        rows.point = point


def ascend(
    gradient: Callable[[Tensor], Tensor],
    start: Tensor,
    clean: Tensor,
    threat: Threat,
    steps: int,
    step_size: float,
) -> Tensor:
    """The same steps on a whole batch with no early exit, as adversarial training takes them."""
    points = start
    for _ in range(steps):
        points = threat.advance(points, gradient(points), step_size, clean)
    return points


def default_step_size(threat: Threat, steps: int) -> float:
    """A quarter of the budget, as in the papers, unless that is too little to reach its edge."""
    return threat.eps / min(4, steps)


@dataclass(frozen=True)
class FGSM(BoundedAttack):
    """One step of the whole budget up the cross-entropy (Goodfellow et al. 2015)."""

    name = "fgsm"
    passes = 2

    def plan(self, case: Case, arena: Arena) -> Plan:
        search = Projected(arena.threat, losses.cross_entropy, arena.threat.eps, random_start=False)
        yield [search.attempt(1)]


@dataclass(frozen=True)
class PGD(BoundedAttack):
    """Projected steps up the cross-entropy from a random start (Madry et al. 2018)."""

    name = "pgd"
    loss: ClassVar[Loss] = staticmethod(losses.cross_entropy)

    steps: int = within(20, 1)
    step_size: float | None = within(None, 0)
    restarts: int = within(1, 1)

    def plan(self, case: Case, arena: Arena) -> Plan:
        size = self.step_size or default_step_size(arena.threat, self.steps)
        search = Projected(arena.threat, type(self).loss, size)
        for wave in growing_waves(self.restarts):
            yield [search.attempt(self.steps) for _ in wave]


@dataclass(frozen=True)
class CW(PGD):
    """PGD on the margin of Carlini and Wagner (2017).

    Their loss is flat once the margin is below -50, by when the attack has stopped.
    """

    name = "cw"
    loss: ClassVar[Loss] = staticmethod(losses.negative_margin)
