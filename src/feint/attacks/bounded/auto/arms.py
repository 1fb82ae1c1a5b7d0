"""The kinds of attack that ``auto`` combines. Each returns the least margin that it saw."""

import math
from collections.abc import Generator

from feint.attacks.bounded.auto.race import Race, Runner
from feint.attacks.bounded.base import Arena, CleanLogits, rivals
from feint.attacks.bounded.fb_pgd import FBPGD
from feint.attacks.bounded.square import SquareSearch
from feint.engine import Attempt, Case, Outcome

Arm = Generator[list[Attempt], list[Outcome], float]

_FULL_SQUARE = 5000
_HEAD_SAMPLES = 128


def race(case: Case, arena: Arena, effort: float) -> Arm:
    contest = Race(case, arena, effort)
    yield from contest.run(first_target=case.label)
    case.notes["reach"] = max(contest.runners[0].reach, 0.0)
    return contest.margin


def restarts(case: Case, arena: Arena, effort: float) -> Arm:
    """Long runs from diverse starts, to any class and to the likeliest ones."""
    (clean,) = yield [CleanLogits.attempt()]
    targets = [case.label, *rivals(clean.logits, case.label, 9)]
    contest = Race(case, arena, math.sqrt(effort))
    count = math.ceil(2 * effort)
    yield from contest.restart(
        [Runner(targets[n % len(targets)], case.image) for n in range(count)]
    )
    return contest.margin


def fb_pgd(case: Case, arena: Arena, effort: float) -> Arm:
    if not len(arena.guides.others(case)):
        return math.inf
    attack = FBPGD(steps=10 if effort < 4 else 20, targets=min(100, math.ceil(4 * effort**1.2)))
    return (yield from attack.imitate(case, arena))


def fitted_head(case: Case, arena: Arena, effort: float) -> Arm:
    """The race again, on gradients that bypass the model's own head."""
    (clean,) = yield [CleanLogits.attempt()]
    head = arena.guides.linear_head(_HEAD_SAMPLES * min(math.ceil(effort), 16))
    contest = Race(case, arena, math.sqrt(effort), head)
    yield from contest.run(*rivals(clean.logits, case.label, 1))
    return contest.margin


def square(case: Case, arena: Arena, effort: float) -> Arm:
    queries = min(_FULL_SQUARE, math.ceil(100 * effort**1.5))
    search = SquareSearch(arena.threat, queries, pace=math.sqrt(_FULL_SQUARE / queries))
    (outcome,) = yield [Attempt(search, queries + 1)]
    return outcome.margin
