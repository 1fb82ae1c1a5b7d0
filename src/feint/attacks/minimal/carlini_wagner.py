"""The attack of Carlini and Wagner (2017), in L2 and in its CIEDE2000 form, PerC-C&W."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from feint.attacks.minimal.base import MinimalAttack, Task, Waves
from feint.attacks.minimal.shrinking import Shrinking, distance_gradient
from feint.engine import Attempt, Case, Engine, Generators, Outcome, Rows
from feint.geometry.batch import dot, each, quantize
from feint.settings import within

_BETAS = 0.9, 0.999


@dataclass(frozen=True)
class CWL2(MinimalAttack):
    """Adam on ‖δ‖² + λ·f_κ, in ``rounds`` of up to ``steps`` that search for the least λ."""

    name = "cw-l2"
    distances = ("l2",)

    steps: int = within(1000, 1)
    rounds: int = within(9, 1)
    weight: float = within(1e-3, 0)
    step_size: float = within(0.01, 0)

    def search(self, case: Case, task: Task) -> Waves:
        low, high, weight, bias = 0.0, math.inf, self.weight, 0.0
        outcomes: list[Outcome] = []
        for _ in range(self.rounds):
            search = _Penalty(task, self.step_size)
            outcomes += yield [Attempt(search, self.steps, weight=weight, bias=bias)]
            bias = outcomes[-1].bias
            if outcomes[-1].distances.min() < math.inf:
                high = weight
            else:
                low = weight
            weight = weight * 10 if high == math.inf else (low + high) / 2
        return outcomes


@dataclass(frozen=True)
class PerCCW(CWL2):
    """The same on C2 + λ·f_κ (Zhao, Liu and Larson 2020)."""

    name = "perc-cw"
    distances = ("ciede2000",)

    weight: float = within(10.0, 0)


@dataclass(frozen=True)
class _Penalty(Shrinking):
    step_size: float

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.angle = torch.atanh((2 * rows.clean - 1) * (1 - 1e-6))
        rows.mean, rows.square = torch.zeros_like(rows.clean), torch.zeros_like(rows.clean)
        rows.checked_loss = rows.full(torch.inf)

    def step(self, rows: Rows, engine: Engine) -> None:
        tanh = rows.angle.tanh()
        point = (tanh + 1) / 2
        # The model sees the rounded image, or the search would settle on changes that round away.
        image = quantize(point)
        slope = self.task.oracle(engine).gradient(rows, image, self.task.hinge)
        self.observe(rows, engine, image, slope.logits)
        if self.task.distance == "l2":
            change = point - rows.clean
            penalty, pull = dot(change, change), 2 * change
        else:
            penalty, pull = distance_gradient(partial(self.measure, rows), point)

        loss = penalty + rows.weight * slope.loss
        checking = rows.step % (rows.steps // 10).clamp_min(1) == 0
        rows.done = rows.done | (checking & (loss > 0.9999 * rows.checked_loss))
        rows.update(checking, checked_loss=loss)

        gradient = pull.addcmul_(each(rows.weight), slope.gradient).mul_((1 - tanh * tanh) / 2)
        rows.mean = rows.mean.lerp(gradient, 1 - _BETAS[0])
        rows.square = rows.square.lerp(gradient * gradient, 1 - _BETAS[1])
        first, second = (each(1 - beta ** (rows.step + 1.0)) for beta in _BETAS)
        scale = (rows.square / second).sqrt_().add_(1e-8)
        rows.angle = rows.angle.addcdiv(rows.mean / first, scale, value=-self.step_size)
