"""What minimum-distance attacks have in common."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from feint.attacks.losses import log_odds_against
from feint.engine import Attempt, Case, Engine, Goal, Oracle, Outcome, Output, Plan, Rows, Search
from feint.geometry.batch import LEVELS
from feint.settings import Settings, within

DISTANCES = ("ciede2000", "l2", "linf")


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
        misled = rejected or any(outcome.bias > 0 for outcome in outcomes)
        if misled and engine.oracle.rounded:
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
