"""The search that ``auto`` spends most of its gradients on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks import losses
from feint.attacks.bounded.base import BallSearch
from feint.engine import Attempt, Engine, Generators, Output, Rows
from feint.engine.taps import LOGITS, POOLED
from feint.geometry.batch import dot

# Inertia helps long sprints to settle deep, and only slows short ones down.
_INERTIA, _LONG = 0.4, 20
_LAST_SHARE = 0.003


@dataclass(frozen=True)
class Sprint(BallSearch):
    """Steps with momentum that start large and die away, toward one class.

    A target equal to the label stands for any class. ``by_features`` takes gradients from a linear
    function of the pooled features, given as ``direction``, in place of the model's head.
    """

    classes: int
    by_features: bool = False
    precise: bool = False

    keeps = ("gap", "closest", "first_gap", "first_logits", "promise", "margin")

    def attempt(
        self, target: int, start: Tensor, steps: int, stride: float, **fields: Tensor
    ) -> Attempt:
        """``stride`` is the first step's size, in budgets."""
        size = float(stride * self.threat.eps)
        return Attempt(self, steps + 1, target=target, point=start, size=size, **fields)

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.previous, rows.closest, rows.gap = rows.point, rows.point, rows.full(torch.inf)
        rows.first_gap, rows.promise = rows.full(0.0), rows.full(0.0)
        rows.first_logits = rows.full(0.0, self.classes)

    def step(self, rows: Rows, engine: Engine) -> None:
        oracle = engine.precise() if self.precise else engine.oracle
        loss, layer = (_along_features, POOLED) if self.by_features else (_toward_target, LOGITS)
        moving = rows.step < rows.steps - 1
        logits, _, gradient = oracle.gradient_where(moving, rows, rows.point, loss, layer)
        margin = self.observe(rows, rows.point, logits)
        to_target = -losses.target_margin(Output(logits, logits), rows)
        gap = torch.where(rows.target == rows.label, margin, to_target)
        rows.update(gap < rows.gap, gap=gap, closest=rows.point)

        size = rows.size * losses.cosine_decay(
            1, _LAST_SHARE, rows.step, (rows.steps - 1).clamp_min(1)
        )
        stepped = self.threat.advance(rows.point, gradient, size, rows.clean)
        inertia = _INERTIA * (rows.step > 0) * (rows.steps / _LONG).clamp_max(1)
        point = self.threat.coast(stepped, rows.point, rows.previous, inertia, rows.clean)
        promise = dot(gradient, point - rows.point)
        rows.update(rows.step == 0, first_gap=gap, first_logits=logits, promise=promise)
        rows.previous, rows.point = rows.point, point


def _toward_target(output: Output, rows: Rows) -> Tensor:
    anywhere = rows.target == rows.label
    return torch.where(
        anywhere, losses.cross_entropy(output, rows), losses.target_margin(output, rows)
    )


def _along_features(output: Output, rows: Rows) -> Tensor:
    return (output.features * rows.direction).sum(1)
