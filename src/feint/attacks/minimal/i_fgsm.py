"""Iterative FGSM (Kurakin, Goodfellow and Bengio 2017)."""

import math
from dataclasses import dataclass

from feint.attacks.minimal.base import MinimalAttack, Task, Waves
from feint.attacks.minimal.shrinking import Shrinking
from feint.engine import Attempt, Case, Engine, Generators, Outcome, Rows
from feint.geometry.batch import LEVELS, each, quantize
from feint.settings import within


@dataclass(frozen=True)
class IFGSM(MinimalAttack):
    """Steps of one grey level up the cross-entropy, until the first success.

    With ``rounds``, round k starts afresh and stays within k levels of the image.
    """

    name = "i-fgsm"
    distances = ("linf",)

    rounds: int | None = within(None, 1, LEVELS)

    def search(self, case: Case, task: Task) -> Waves:
        outcomes: list[Outcome] = []
        for levels in range(1, self.rounds + 1) if self.rounds else [LEVELS]:
            outcomes += yield [Attempt(_SignSteps(task), self.steps + 1, radius=levels / LEVELS)]
            if outcomes[-1].distances.min() < math.inf:
                break
        return outcomes


@dataclass(frozen=True)
class _SignSteps(Shrinking):
    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.point = rows.clean

    def step(self, rows: Rows, engine: Engine) -> None:
        slope = self.task.oracle(engine).gradient(rows, rows.point, self.task.cross_entropy)
        self.observe(rows, engine, rows.point, slope.logits)
        rows.done = rows.distances[:, 0].isfinite()
        change = rows.point - rows.clean + slope.gradient.sign() / LEVELS
        rows.point = quantize(rows.clean + change.clamp(-each(rows.radius), each(rows.radius)))
