"""Decoupled direction and norm (Rony et al. 2019)."""

from dataclasses import dataclass

import numpy as np
import torch

from feint.attacks.losses import cosine_decay
from feint.attacks.minimal.base import MinimalAttack, Task, Waves
from feint.attacks.minimal.shrinking import Shrinking
from feint.engine import Attempt, Case, Engine, Generators, Rows
from feint.geometry.batch import each, length, peak, quantize, unit
from feint.settings import within


@dataclass(frozen=True)
class DDN(MinimalAttack):
    """Steps up the cross-entropy on a sphere that shrinks by ``gamma`` after each success."""

    name = "ddn"
    distances = ("l2",)

    gamma: float = within(0.05, 0, 1)
    radius: float = within(1.0, 0)

    def search(self, case: Case, task: Task) -> Waves:
        return (yield [Attempt(_OnSphere(task, self.gamma), self.steps, radius=self.radius)])


@dataclass(frozen=True)
class _OnSphere(Shrinking):
    gamma: float

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.point, rows.farthest = rows.clean, length(torch.maximum(rows.clean, 1 - rows.clean))
        noise = np.stack([rng.standard_normal(rows.clean.shape[1:], np.float32) for rng in rngs])
        rows.fallback = torch.from_numpy(noise).to(rows.clean.device)

    def step(self, rows: Rows, engine: Engine) -> None:
        slope = self.task.oracle(engine).gradient(rows, rows.point, self.task.cross_entropy)
        fooled = self.observe(rows, engine, rows.point, slope.logits) < 0
        gradient = torch.where(each(peak(slope.gradient) > 0), slope.gradient, rows.fallback)
        change = (rows.point - rows.clean).addcmul_(
            each(cosine_decay(1, 0.01, rows.step, rows.steps)), unit(gradient)
        )
        growth = torch.where(fooled, 1 - self.gamma, 1 + self.gamma)
        rows.radius = torch.minimum(rows.radius * growth, rows.farthest)
        rows.point = quantize(rows.clean.addcmul(each(rows.radius), unit(change)))
