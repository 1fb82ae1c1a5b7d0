"""PerC-AL (Zhao, Liu and Larson 2020)."""

from dataclasses import dataclass
from functools import partial

import torch

from feint.attacks.losses import cosine_decay
from feint.attacks.minimal.base import MinimalAttack, Task, Waves
from feint.attacks.minimal.shrinking import Shrinking, distance_gradient
from feint.engine import Attempt, Case, Engine, Generators, Rows
from feint.geometry.batch import each, quantize, unit
from feint.settings import within


@dataclass(frozen=True)
class PerCAL(MinimalAttack):
    """Alternates: up the cross-entropy until the image fools the model, then down C2.

    ``color_step`` is 0.5 when targeted and 0.1 when not.
    """

    name = "perc-al"
    distances = ("ciede2000",)

    step_size: float = within(1.0, 0)
    color_step: float | None = within(None, 0)

    def search(self, case: Case, task: Task) -> Waves:
        color_step = self.color_step or (0.5 if task.goal.targeted else 0.1)
        return (yield [Attempt(_Alternation(task, self.step_size, color_step), self.steps)])


@dataclass(frozen=True)
class _Alternation(Shrinking):
    step_size: float
    color_step: float

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.point, rows.fooled = rows.clean, rows.full(False)

    def step(self, rows: Rows, engine: Engine) -> None:
        oracle, fooled = self.task.oracle(engine), rows.fooled
        loss = self.task.cross_entropy
        move = oracle.gradient_where(~fooled, rows, rows.point, loss, score_rest=False).gradient
        if not fooled.is_cpu:  # asking which rows need it would stall the device
            visibility = distance_gradient(partial(self.measure, rows), rows.point)[1]
            move = torch.where(each(fooled), -visibility, move)
        elif len(at := fooled.nonzero()[:, 0]):
            those = Rows(label=rows.label, lab=rows.lab)[at]
            move[at] = -distance_gradient(partial(self.measure, those), rows.point[at])[1]
        size = torch.where(
            fooled,
            cosine_decay(self.color_step, self.color_step / 10, rows.step, rows.steps),
            cosine_decay(self.step_size, self.step_size / 100, rows.step, rows.steps),
        )
        rows.point = rows.point.addcmul(each(size), unit(move)).clamp_(0, 1)
        image = quantize(rows.point)
        rows.fooled = self.observe(rows, engine, image, oracle.logits(rows, image)) < 0
