"""Auto-PGD (Croce and Hein 2020)."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from feint.attacks import losses
from feint.attacks.bounded.base import Arena, BallSearch, BoundedAttack, against_rivals
from feint.engine import Attempt, Case, Engine, Generators, Plan, Rows
from feint.engine.oracle import Loss
from feint.geometry.batch import each
from feint.settings import within


@cache
def checkpoint_gaps(steps: int, device: torch.device) -> Tensor:
    """At each checkpoint, the steps since the one before; zero elsewhere."""
    gap, shrink, least = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    gaps, at = [0] * (steps + 1), gap
    while at <= steps:
        gaps[at] = gap
        gap = max(gap - shrink, least)
        at += gap
    return torch.tensor(gaps, device=device)


@dataclass(frozen=True)
class AutoProjected(BallSearch):
    loss: Loss
    steps: int

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        noise = torch.stack([self.threat.noise(rows.clean.shape[1:], rng) for rng in rngs])
        noise = noise * each(self.threat.eps / self.threat.size(noise).clamp_min(1e-12))
        rows.point = (rows.clean + noise.to(rows.clean.device)).clamp_(0, 1)
        rows.previous = rows.top_point = rows.top_gradient = rows.point
        rows.size, rows.rises, rows.halved = (
            rows.full(2.0 * self.threat.eps),
            rows.full(0),
            rows.full(True),
        )
        rows.last_loss, rows.top_loss, rows.checked_loss = (rows.full(-torch.inf) for _ in range(3))

    def step(self, rows: Rows, engine: Engine) -> None:
        moving = rows.step < self.steps
        logits, loss, gradient = engine.oracle.gradient_where(moving, rows, rows.point, self.loss)
        self.observe(rows, rows.point, logits)
        rows.update(
            loss > rows.top_loss, top_loss=loss, top_point=rows.point, top_gradient=gradient
        )
        rows.rises = rows.rises + ((loss > rows.last_loss) & (rows.step > 0))
        rows.last_loss = loss

        gap = checkpoint_gaps(self.steps, loss.device)[rows.step]
        stalled = ~rows.halved & (rows.top_loss <= rows.checked_loss)
        halve = (gap > 0) & ((rows.rises <= 0.75 * gap) | stalled)
        rows.update(halve, size=rows.size / 2, point=rows.top_point)
        gradient = torch.where(each(halve), rows.top_gradient, gradient)
        rows.update(gap > 0, halved=halve, checked_loss=rows.top_loss, rises=rows.full(0))

        stepped = self.threat.advance(rows.point, gradient, rows.size, rows.clean)
        inertia = 0.25 * (rows.step > 0)
        point = self.threat.coast(stepped, rows.point, rows.previous, inertia, rows.clean)
        rows.previous, rows.point = rows.point, point


@dataclass(frozen=True)
class APGDCE(BoundedAttack):
    """Auto-PGD on the cross-entropy."""

    name = "apgd-ce"

    steps: int = within(100, 1)
    restarts: int = within(1, 1)

    def plan(self, case: Case, arena: Arena) -> Plan:
        search = AutoProjected(arena.threat, losses.cross_entropy, self.steps)
        for _ in range(self.restarts):
            yield [Attempt(search, self.steps + 1)]


@dataclass(frozen=True)
class APGDT(BoundedAttack):
    """Auto-PGD on the targeted DLR loss, against each of the likeliest wrong classes."""

    name = "apgd-t"

    steps: int = within(100, 1)
    targets: int = within(9, 1)

    def plan(self, case: Case, arena: Arena) -> Plan:
        search = AutoProjected(arena.threat, losses.targeted_dlr, self.steps)
        yield from against_rivals(case, search, self.steps + 1, self.targets)
