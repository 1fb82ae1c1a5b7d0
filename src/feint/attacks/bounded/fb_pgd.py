"""FB-PGD (Lin, Fan and Zhang 2022)."""

import math
from collections.abc import Generator
from dataclasses import dataclass

from feint.attacks import losses
from feint.attacks.bounded.base import Arena, BoundedAttack, growing_waves
from feint.attacks.bounded.pgd import Projected, default_step_size
from feint.engine import Attempt, Case, Outcome, Plan
from feint.engine.taps import POOLED
from feint.settings import within


@dataclass(frozen=True)
class Imitation(Projected):
    keeps = ("margin",)
    reports = ("prediction", "guide_image")


@dataclass(frozen=True)
class FBPGD(BoundedAttack):
    """Makes the image's features resemble those of ``targets`` images of other classes.

    ``layer`` is ``pooled`` (the input of the classifier head), ``logits``, or a module's name.
    """

    name = "fb-pgd"

    steps: int = within(20, 1)
    targets: int = within(100, 1)
    step_size: float | None = within(None, 0)
    layer: str = POOLED

    def plan(self, case: Case, arena: Arena) -> Plan:
        yield from self.imitate(case, arena)

    def imitate(self, case: Case, arena: Arena) -> Generator[list[Attempt], list[Outcome], float]:
        """Returns the least margin that it saw."""
        size = self.step_size or default_step_size(arena.threat, self.steps)
        search = Imitation(arena.threat, losses.feature_similarity, size, self.layer)
        guides, margin = arena.guides, math.inf
        places = guides.draw(case, self.targets)
        for wave in growing_waves(self.targets):
            outcomes = yield [
                search.attempt(
                    self.steps,
                    guide=guides.features(places[at], self.layer),
                    guide_image=int(guides.indices[places[at]]),
                )
                for at in wave
            ]
            margin = min(margin, *(outcome.margin for outcome in outcomes))
        return margin
