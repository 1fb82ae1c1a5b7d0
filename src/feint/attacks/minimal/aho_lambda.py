"""Aho-λ (Xu and Jiang 2021)."""

from dataclasses import dataclass
from functools import partial

import torch

from feint.attacks.losses import cosine_decay
from feint.attacks.minimal.base import MinimalAttack, Task, Waves
from feint.attacks.minimal.shrinking import Shrinking, distance_gradient
from feint.engine import Attempt, Case, Engine, Generators, Rows
from feint.geometry.batch import each, quantize, unit
from feint.geometry.texture import texture_mask
from feint.settings import within


@dataclass(frozen=True)
class AhoLambda(MinimalAttack):
    """Descends C2 + λ·f_κ on the most textured ``ratio`` of the image, adapting λ as it goes.

    At step i, λ changes by the factor 1 ± θ^i. ``printed_rule`` uses the signs as the paper prints
    them; with ``normalize=False`` and ``momentum=0`` the step is its plain gradient step.
    """

    name = "aho-lambda"
    distances = ("ciede2000",)
    takes_mask = True

    ratio: float = within(0.7, 0, 1)
    per_pixel: bool = False
    weight: float = within(1.0, 1e-6, 1e6)
    theta: float | None = within(None, 0, 1)
    step_size: float = within(1.0, 0)
    momentum: float = within(0.5, 0, 1)
    normalize: bool = True
    printed_rule: bool = False

    def search(self, case: Case, task: Task) -> Waves:
        mask = texture_mask(case.image[None], self.ratio, self.per_pixel)[0]
        mask = mask if case.mask is None else mask & case.mask
        return (yield [Attempt(_Descent(task, self), self.steps + 1, mask=mask)])


@dataclass(frozen=True)
class _Descent(Shrinking):
    attack: AhoLambda

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.point, rows.weight = rows.clean, rows.full(self.attack.weight)
        rows.velocity = torch.zeros_like(rows.clean)

    def step(self, rows: Rows, engine: Engine) -> None:
        attack, image = self.attack, quantize(rows.point)
        slope = self.task.oracle(engine).gradient(rows, image, self.task.hinge)
        fooled = self.observe(rows, engine, image, slope.logits) < 0

        theta = 0.01 ** (1 / attack.steps) if attack.theta is None else attack.theta
        change = theta ** (rows.step + 1.0) * torch.where(fooled != attack.printed_rule, -1, 1)
        # Early successes cut λ twentyfold each, which later steps could never win back.
        rows.weight = (rows.weight * (1 + change)).clamp(attack.weight / 10, 1e6)

        _, visibility = distance_gradient(partial(self.measure, rows), rows.point)
        gradient = visibility.addcmul_(each(rows.weight), slope.gradient).mul_(rows.mask)
        size = cosine_decay(attack.step_size, attack.step_size / 20, rows.step, rows.steps)
        move = unit(gradient) if attack.normalize else gradient
        rows.velocity = move = move.lerp(rows.velocity, attack.momentum)
        rows.point = rows.point.addcmul(each(size), move, value=-1).clamp_(0, 1)
