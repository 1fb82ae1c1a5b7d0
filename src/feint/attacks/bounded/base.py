"""What attacks at a fixed budget have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from feint.attacks.bounded.guides import Guides
from feint.engine import Attempt, Case, Engine, Generators, Plan, Rows, Search
from feint.engine.goal import MISCLASSIFY
from feint.geometry.threat import Threat
from feint.settings import Settings

DOUBT = 8
"""On the odd image, rounding shifts margins by this many times what the probe saw. An attempt that
ends within that of the boundary is shown to the verifier."""


class Arena(Protocol):
    """An evaluation at one budget, as an attack sees it."""

    engine: Engine
    threat: Threat
    guides: Guides
    survivors: dict[int, dict[str, Any]]
    """The images still standing, with what plans have noted on them."""
    findings: list[str]

    def stage(
        self, name: str, plan: Callable[[Case, "Arena"], Plan], images: Sequence[int] | None = None
    ) -> int:
        """Run the plan on these survivors, or on all, and return how many it broke."""
        ...


@dataclass(frozen=True)
class BoundedAttack(Settings):
    def run(self, arena: Arena) -> None:
        arena.stage(str(self), self.plan)

    def plan(self, case: Case, arena: Arena) -> Plan:
        raise NotImplementedError

    @property
    def passes(self) -> int:
        """Roughly what a robust image costs."""
        return getattr(self, "steps", 100)


@dataclass(frozen=True)
class BallSearch(Search):
    """Remembers each row's point of least margin, and has it verified if it looks like a hit."""

    threat: Threat
    reports: ClassVar[tuple[str, ...]] = ("prediction",)

    def start(self, rows: Rows, rngs: Generators) -> None:
        rows.best, rows.margin = rows.clean, rows.full(torch.inf)
        rows.unverified, rows.prediction = rows.full(False), rows.label.clone()

    def random_points(self, rows: Rows, rngs: Generators) -> Tensor:
        noise = torch.stack([self.threat.noise(rows.clean.shape[1:], rng) for rng in rngs])
        return (rows.clean + noise.to(rows.clean.device)).clamp_(0, 1)

    def observe(
        self, rows: Rows, points: Tensor, logits: Tensor, allowed: Tensor | bool = True
    ) -> Tensor:
        """Take note of the points, and return their margins."""
        margin = MISCLASSIFY.margin(logits, rows.label)
        better = (margin < rows.margin) & allowed
        rows.update(better, best=points, margin=margin, unverified=better)
        return margin

    def foresee(self, rows: Rows, points: Tensor, margin: Tensor) -> None:
        """Send points that are expected to be hits straight to the verifier, saving a gradient."""
        expected = (margin < 0) & ~(rows.unverified & (rows.margin < 0))
        rows.update(expected, best=points, margin=margin, unverified=expected)

    def settle(self, rows: Rows, engine: Engine) -> None:
        doubt = torch.where(rows.step < rows.steps, 0.5, DOUBT) * engine.oracle.noise
        suspects = rows.unverified & (rows.margin <= doubt)
        if not len(at := suspects.nonzero()[:, 0]):
            return
        points = rows.best[at]
        verdict = engine.verifier.judge(points, rows.label[at])
        rows.hit[at] = verdict.met & self.threat.contains(points, rows.clean[at])
        rows.prediction[at] = verdict.prediction
        rows.forward_passes[at] += verdict.passes
        rows.unverified[at] = False
        # A false alarm must not hide later hits whose margin is less negative.
        rows.margin[at] = rows.margin[at].clamp_min(0)


@dataclass(frozen=True)
class CleanLogits(Search):
    keeps = ("logits",)

    def step(self, rows: Rows, engine: Engine) -> None:
        rows.logits = engine.oracle.logits(rows, rows.clean)

    @classmethod
    def attempt(cls) -> Attempt:
        return Attempt(cls(), 1)


def rivals(logits: Tensor, label: int, count: int) -> list[int]:
    """The wrong classes that score highest."""
    best = logits.nan_to_num().topk(min(count + 1, len(logits))).indices.tolist()
    return [rival for rival in best if rival != label][:count]


def against_rivals(case: Case, search: Search, steps: int, targets: int) -> Plan:
    """One attempt on each likely wrong class. Most images that fall, fall to the first."""
    (clean,) = yield [CleanLogits.attempt()]
    first, *others = (
        Attempt(search, steps, target=target)
        for target in rivals(clean.logits, case.label, targets)
    )
    yield [first]
    if others:
        yield others


def growing_waves(count: int, largest: int = 32) -> list[range]:
    """``range(count)`` in runs of 1, 2, 4, …, so that an easy image pays for few attempts."""
    waves, start = [], 0
    while start < count:
        waves.append(range(start, min(count, start + min(start + 1, largest))))
        start = waves[-1].stop
    return waves
