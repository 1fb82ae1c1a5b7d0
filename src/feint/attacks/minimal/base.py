"""What minimum-distance attacks have in common."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from feint.attacks.losses import log_odds_against
from feint.engine import (
    Attempt,
    Case,
    Engine,
    Generators,
    Goal,
    Oracle,
    Outcome,
    Output,
    Plan,
    Rows,
    Search,
)
from feint.geometry import color
from feint.geometry.batch import LEVELS, length, peak, to_bytes
from feint.settings import Settings, within

DISTANCES = ("ciede2000", "l2", "linf")
# The closest candidate is kept at each of these depths past the boundary, in units of the fast
# copy's noise. If the verifier rejects one, the next is there.
_DEPTHS = (0.0, 0.7, 1.5, 3.0, 6.0, 12.0, 30.0)
_LEAST_NOISE = 1e-4
_CALIBRATION = 0.7


@dataclass(frozen=True)
class Task:
    goal: Goal
    distance: str
    precise: bool = False
    """Search in float32."""

    def oracle(self, engine: Engine) -> Oracle:
        return engine.precise() if self.precise else engine.oracle

    def cross_entropy(self, output: Output, rows: Rows) -> Tensor:
        odds = log_odds_against(output.logits, rows.label)
        return -odds if self.goal.targeted else odds

    def hinge(self, output: Output, rows: Rows) -> Tensor:
        """Carlini and Wagner's f_κ, shifted to be zero once the goal is met."""
        return (self.goal.margin(output.logits, rows.label) + rows.bias).clamp_min(0)


Waves = Generator[list[Attempt], list[Outcome], list[Outcome]]


@dataclass(frozen=True)
class MinimalAttack(Settings):
    distances: ClassVar[tuple[str, ...]]
    """The distances that it can minimise. The first is its default."""
    takes_mask: ClassVar[bool] = False

    steps: int = within(100, 1)

    def search(self, case: Case, task: Task) -> Waves:
        """Run the attempts on one image, and return all their outcomes."""
        raise NotImplementedError

    def plan(self, case: Case, task: Task, engine: Engine) -> Plan:
        outcomes = yield from self.search(case, task)
        rejected = yield from _keep_closest(outcomes, task.goal)
        if rejected and engine.oracle.rounded:
            outcomes = yield from self.search(case, replace(task, precise=True))
            yield from _keep_closest(outcomes, task.goal)


def _keep_closest(
    outcomes: list[Outcome], goal: Goal
) -> Generator[list[Attempt], list[Outcome], int]:
    """Verify candidates from the closest on. Returns how many were rejected."""
    candidates = [
        (distance, levels)
        for outcome in outcomes
        for distance, levels in zip(outcome.distances.tolist(), outcome.candidates, strict=True)
        if distance < np.inf
    ]
    rejected: list[Tensor] = []
    for _, levels in sorted(candidates, key=lambda candidate: candidate[0]):
        if not any(torch.equal(levels, other) for other in rejected):
            # A success ends the plan here.
            yield [Attempt(Verification(goal), 1, best=levels / LEVELS)]
            rejected.append(levels)
    return len(rejected)


@dataclass(frozen=True)
class Verification(Search):
    """Shows ``best`` to the verifier, in one batch with other images' candidates."""

    goal: Goal
    reports = ("prediction",)
    replayable = False

    def step(self, rows: Rows, engine: Engine) -> None:
        verdict = engine.verifier.judge(rows.best, rows.label, self.goal)
        rows.hit, rows.prediction = verdict.met, verdict.prediction
        rows.forward_passes += verdict.passes


@dataclass(frozen=True)
class Shrinking(Search):
    """Keeps each row's closest 8-bit successes."""

    task: Task
    keeps: ClassVar[tuple[str, ...]] = ("candidates", "distances")

    def start(self, rows: Rows, rngs: Generators) -> None:
        levels = to_bytes(rows.clean)[:, None]
        rows.candidates = levels.repeat(1, len(_DEPTHS), 1, 1, 1)
        rows.distances, rows.bias = rows.full(torch.inf, len(_DEPTHS)), rows.full(0.0)
        if self.task.distance == "ciede2000":
            rows.lab = torch.stack(color.to_lab(rows.clean), 1)

    def observe(
        self,
        rows: Rows,
        engine: Engine,
        images: Tensor,
        logits: Tensor,
        distance: Tensor | None = None,
    ) -> Tensor:
        """Take note of 8-bit images, and return their margins: negative where they succeed."""
        noise = self.task.oracle(engine).noise
        margin = self.task.goal.margin(logits, rows.label)
        if self.task.oracle(engine).rounded:
            self._calibrate(rows, engine, images, margin)
        margin = margin + rows.bias
        if images.is_cpu and not (margin < 0).any():
            return margin
        distance = self.measure(rows, images) if distance is None else distance
        depths = margin.new_tensor(_DEPTHS) * max(noise, _LEAST_NOISE)
        closer = (margin[:, None] < -depths) & (distance[:, None] < rows.distances)
        rows.distances = torch.where(closer, distance[:, None], rows.distances)
        if images.is_cpu:
            row, depth = closer.nonzero(as_tuple=True)
            rows.candidates[row, depth] = to_bytes(images)[row]
        else:  # indexing by a mask would stall the device
            where = closer[..., None, None, None]
            rows.candidates = torch.where(where, to_bytes(images)[:, None], rows.candidates)
        return margin

    def measure(self, rows: Rows, images: Tensor) -> Tensor:
        if self.task.distance == "ciede2000":
            return color.c2(rows.lab.unbind(1), images)
        return (length if self.task.distance == "l2" else peak)(images - rows.clean)

    def _calibrate(self, rows: Rows, engine: Engine, images: Tensor, margin: Tensor) -> None:
        """Rounded weights shift the boundary. Once the search is near it, ask by how much."""
        due = rows.step == (rows.steps * _CALIBRATION).long()
        if not images.is_cpu or not len(at := due.nonzero()[:, 0]):
            return
        verdict = engine.verifier.judge(images[at], rows.label[at], self.task.goal)
        rows.forward_passes[at] += verdict.passes
        limit = _DEPTHS[-2] * engine.oracle.noise
        rows.bias[at] = (verdict.margin - margin[at]).nan_to_num(0, 0, 0).clamp(-limit, limit)


def distance_gradient(
    distance: Callable[[Tensor], Tensor], images: Tensor
) -> tuple[Tensor, Tensor]:
    variable = images.detach().requires_grad_()
    with torch.enable_grad():
        values = distance(variable)
        return values.detach(), torch.autograd.grad(values.sum(), variable)[0]
