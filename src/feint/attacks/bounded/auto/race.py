"""A race between the wrong classes of one image, in which the hopeless ones drop out early."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from feint.attacks import losses
from feint.attacks.bounded.auto.sprint import Sprint
from feint.attacks.bounded.base import DOUBT, Arena, rivals
from feint.attacks.bounded.pgd import Projected
from feint.engine import Attempt, Case, Outcome

Waves = Generator[list[Attempt], list[Outcome], None]


class Round(NamedTuple):
    """A runner enters if ``share`` of its reach plus ``repeats`` last gains close its gap."""

    steps: int
    stride: float
    share: float = math.inf
    repeats: float = 0.0


_ROUNDS = (
    Round(2, 2.0),
    Round(6, 2.0, share=0.3, repeats=2.0),
    Round(20, 2.0, share=0.06, repeats=1.0),
    Round(60, 1.0, share=0.02, repeats=2.0),
)
_RESTART_ROUND = 2
_PHOTO_FINISH = Round(80, 1.0)
_RIVALS, _FINALISTS = 9, 3
# If the winner's gap is under the first share of its reach, every runner under the second restarts.
_NEAR_MISS, _IN_SIGHT = 0.1, 0.6


@dataclass
class Runner:
    target: int
    point: Tensor
    rounds: int = 0
    first_gap: float = math.inf
    """The margin to the target at the clean image."""
    gap: float = math.inf
    promise: float = 0.0
    """The gain that the gradient at the clean image predicted."""
    last_gain: float = 0.0

    @property
    def reach(self) -> float:
        """The scale of what attacks achieve here. A broken promise hints that there is more."""
        return max(self.first_gap - self.gap, self.promise / 2)

    def record(self, outcome: Outcome) -> None:
        if self.first_gap == math.inf:
            self.first_gap, self.promise = outcome.first_gap, outcome.promise
        self.last_gain = max(self.gap - outcome.gap, 0.0) if self.gap < math.inf else 0.0
        if outcome.gap < self.gap:
            self.gap, self.point = outcome.gap, outcome.closest
        self.rounds += 1


class _Scatter(Projected):
    keeps = ("point",)


@dataclass
class Race:
    """Decides from this image alone, so its result does not depend on the others."""

    case: Case
    arena: Arena
    effort: float
    head: Tensor | None = None
    """A linear stand-in for the model's head, (classes, features), to take gradients from."""
    margin: float = math.inf
    runners: list[Runner] = field(default_factory=list)
    """Closest first, once the race is over."""

    def __post_init__(self) -> None:
        self._sprint = Sprint(self.arena.threat, self.arena.engine.classes, self.head is not None)
        self._noise = self.arena.engine.oracle.noise

    def run(self, first_target: int) -> Waves:
        """Most images that fall, fall to the first target, so it goes ahead of the others."""
        case = self.case
        leader = Runner(first_target, case.image)
        (opening,) = yield from self._heat([leader])
        yield from self._heat([leader])
        classes = rivals(opening.first_logits, case.label, math.ceil(_RIVALS * max(self.effort, 1)))
        others = [Runner(target, case.image) for target in classes if target != first_target]
        yield from self._heat(others)
        for runner in others:
            # Where the leader gained much in its second round, others may too.
            runner.last_gain = leader.last_gain * runner.reach / max(leader.reach, 1e-30)
        yield from self._run_out([leader, *others])

        if self.runners[0].gap <= _NEAR_MISS * self.effort * self.runners[0].reach:
            # Close calls are where a basin that the short rounds never saw can change the verdict.
            in_sight = [runner for runner in self.runners if runner.gap <= _IN_SIGHT * runner.reach]
            yield from self.restart(in_sight * math.ceil(math.sqrt(self.effort)))
        yield from self._photo_finish()

    def restart(self, runners: Sequence[Runner]) -> Waves:
        """Send runners off again from output-diversified starts (Tashiro et al. 2020)."""
        if not runners:
            return
        threat, classes = self.arena.threat, self.arena.engine.classes
        scatter = _Scatter(threat, losses.logit_direction, threat.eps)
        directions = torch.from_numpy(self.case.rng.uniform(-1, 1, (len(runners), classes))).float()
        starts = yield [scatter.attempt(2, direction=direction) for direction in directions]
        fresh = [
            replace(runner, point=start.point, rounds=_RESTART_ROUND, gap=math.inf)
            for runner, start in zip(runners, starts, strict=True)
        ]
        yield from self._heat(fresh)
        yield from self._run_out(fresh)

    def _run_out(self, runners: list[Runner]) -> Waves:
        for number in range(1, len(_ROUNDS)):
            yield from self._heat([r for r in runners if r.rounds == number and self._qualifies(r)])
        self.runners = sorted(self.runners + runners, key=lambda runner: runner.gap)

    def _qualifies(self, runner: Runner) -> bool:
        entry = _ROUNDS[runner.rounds]
        hope = self.effort * entry.share * runner.reach + entry.repeats * runner.last_gain
        return runner.gap <= hope + self._noise

    def _photo_finish(self) -> Waves:
        """What is too close for 16 bits to call goes on in float32."""
        if not self.arena.engine.oracle.rounded:
            return
        closest = {runner.target: runner for runner in reversed(self.runners)}
        close = [replace(r, gap=math.inf) for r in closest.values() if r.gap < DOUBT * self._noise]
        precise = replace(self._sprint, precise=True)
        yield from self._heat(close, Round(0, 0.0), precise)
        finalists = sorted((r for r in close if r.gap < 2 * self._noise), key=lambda r: r.gap)
        yield from self._heat(finalists[:_FINALISTS], _PHOTO_FINISH, precise)

    def _heat(
        self, runners: list[Runner], leg: Round | None = None, sprint: Sprint | None = None
    ) -> Generator[list[Attempt], list[Outcome], list[Outcome]]:
        if not runners:
            return []
        leg, sprint = leg or _ROUNDS[runners[0].rounds], sprint or self._sprint
        steps = math.ceil(leg.steps * math.sqrt(self.effort))
        outcomes = yield [
            sprint.attempt(runner.target, runner.point, steps, leg.stride, **self._aim(runner))
            for runner in runners
        ]
        for runner, outcome in zip(runners, outcomes, strict=True):
            runner.record(outcome)
            self.margin = min(self.margin, outcome.margin)
        return outcomes

    def _aim(self, runner: Runner) -> dict[str, Tensor]:
        if self.head is None:
            return {}
        return {"direction": self.head[runner.target] - self.head[self.case.label]}
