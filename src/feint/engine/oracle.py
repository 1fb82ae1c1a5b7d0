"""Logits, features and input gradients for attacks, from the fast copy where there is one."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from feint.engine.batching import Batching
from feint.engine.diagnosis import Diagnosis, input_gradient
from feint.engine.fast import FastCopy
from feint.engine.rows import COUNTS, Rows
from feint.engine.subject import Subject
from feint.engine.tape import Tape
from feint.engine.taps import LOGITS, POOLED, Tap, layer_tap, pooled_tap
from feint.geometry.batch import each, length, peak

_DRAWS = 8
# float16 has a narrow range. Gradients are scaled to peak near this, which leaves room both ways.
_HALF_PEAK = 16


class Output(NamedTuple):
    logits: Tensor
    features: Tensor


class Slope(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


Loss = Callable[[Output, Rows], Tensor]
"""One value per row. Only the features, which by default are the logits, may steer it."""


class Oracle:
    """Runs the model for a search. What it sees is a lead for the verifier, never a verdict."""

    def __init__(
        self, subject: Subject, diagnosis: Diagnosis, probe: Tensor, batching: Batching
    ) -> None:
        self._subject, self._forward, self._probe = subject, diagnosis.forward, probe
        self.batching = batching
        self._classes = diagnosis.sample.logits.shape[1]
        self.draws = _DRAWS if diagnosis.random else 1
        self.fast: FastCopy | None = None
        self.noise = 0.0
        """How far the fast copy's margins may be from the model's own."""
        steepest = float(diagnosis.sample.gradient.nan_to_num(0, 0, 0).abs().max())
        self._pull = _HALF_PEAK / (steepest + 1e-20)
        self._pooled = pooled_tap(diagnosis.sample.tape, len(probe))
        self._named: dict[str, tuple[FastCopy | None, Tap]] = {}

    @property
    def dtype(self) -> torch.dtype:
        return self.fast.dtype if self.fast else torch.float32

    @property
    def rounded(self) -> bool:
        """Whether it works in less than float32."""
        return self.dtype != torch.float32

    @property
    def coarse(self) -> bool:
        """Whether it works in less than the TF32 that GPUs use by default."""
        return self.dtype == torch.bfloat16

    def output(self, points: Tensor, layer: str = LOGITS) -> Output:
        """One differentiable pass, neither batched nor counted."""
        fast, tap = self._view(layer)
        with fast or nullcontext(), tap() if tap else nullcontext([]) as seen:
            logits = self._forward(points)
        return Output(logits, seen[-1] if seen else logits)

    def slope(self, points: Tensor, loss: Callable[[Output], Tensor], layer: str = LOGITS) -> Slope:
        """One pass there and back, neither batched nor counted. The gradient is always finite."""
        variable = points.detach().requires_grad_()
        with torch.enable_grad():
            output = self.output(variable, layer)
            values = loss(output)
            if self.dtype == torch.float16:
                gradient = self._scaled_gradient(values.sum(), output.features, variable)
            else:
                gradient = input_gradient(values.sum(), variable)
        gradient = gradient.contiguous().nan_to_num(0, 0, 0)
        return Slope(output.logits.detach(), values.detach(), gradient)

    def look(self, points: Tensor, layer: str = LOGITS) -> Output:
        """Forward passes that belong to no one image."""

        def work(part: slice) -> list[Tensor]:
            return _mean([self.output(points[part], layer) for _ in range(self.draws)])

        return Output(*self.batching.map(len(points), work))

    def logits(self, rows: Rows, points: Tensor) -> Tensor:
        rows.forward_passes += self.draws
        return self.look(points).logits

    def gradient_where(
        self,
        needed: Tensor,
        rows: Rows,
        points: Tensor,
        loss: Loss,
        layer: str = LOGITS,
        score_rest: bool = True,
    ) -> Slope:
        """As ``gradient``, but rows that do not need one may get zeros in its place."""
        # Finding out which rows need one would stall a GPU for longer than it saves.
        if not points.is_cpu or needed.all():
            return self.gradient(rows, points, loss, layer)
        pieces: list[tuple[Tensor, tuple[Tensor, ...]]] = []
        if len(at := needed.nonzero()[:, 0]):
            those = rows[at]
            pieces.append((at, self.gradient(those, points[at], loss, layer)))
            for name in COUNTS:
                vars(rows)[name][at] = vars(those)[name]
        if score_rest:
            at = (~needed).nonzero()[:, 0]
            output = self.look(points[at], layer)
            pieces.append((at, (output.logits, loss(output, rows[at]))))
            rows.forward_passes[at] += self.draws
        slope = Slope(rows.full(0.0, self._classes), rows.full(0.0), torch.zeros_like(points))
        for at, piece in pieces:
            for whole, part in zip(slope, piece, strict=False):
                whole.index_copy_(0, at, part)
        return slope

    def gradient(self, rows: Rows, points: Tensor, loss: Loss, layer: str = LOGITS) -> Slope:
        """The loss at each point with its gradient."""

        def work(part: slice) -> list[Tensor]:
            those = rows if part == slice(0, len(rows)) else rows[part]
            slope = partial(self.slope, points[part], lambda output: loss(output, those), layer)
            return _mean([slope() for _ in range(self.draws)])

        slope = Slope(*self.batching.map(len(points), work))
        rows.forward_passes += self.draws
        rows.backward_passes += self.draws
        rows.blind_passes += self.draws * (peak(slope.gradient) == 0)
        return slope

    def _scaled_gradient(self, loss: Tensor, features: Tensor, points: Tensor) -> Tensor:
        """Each row's pull on the features is brought to one size on its way through the model."""
        if not loss.requires_grad:
            return torch.zeros_like(points)
        pull = input_gradient(loss, features)
        shrink = (length(pull) / self._pull).clamp_min(1e-30)
        return input_gradient((features * (pull / shrink[:, None])).sum(), points) * each(shrink)

    def _view(self, layer: str) -> tuple[FastCopy | None, Tap | None]:
        if layer in (LOGITS, POOLED):
            return self.fast, self._pooled if layer == POOLED else None
        if layer not in self._named:
            tap, fast = layer_tap(self._subject.layer(layer), layer), None
            if self.fast:  # a new plan, which does not fold the tapped layer away
                with torch.no_grad(), Tape() as tape, tap():
                    self._forward(self._probe)
                fast = FastCopy(tape, self.fast.dtype)
            self._named = {layer: (fast, tap)}
        return self._named[layer]


def _mean(draws: list) -> list[Tensor]:
    if len(draws) == 1:
        return list(draws[0])
    return [torch.stack(values).mean(0) for values in zip(*draws, strict=True)]
