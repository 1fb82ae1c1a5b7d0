"""The bookkeeping of a search for the closest image that succeeds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from feint.attacks.minimal.base import Task
from feint.engine import Engine, Generators, Rows, Search
from feint.geometry import color
from feint.geometry.batch import LEVELS, length, peak, to_bytes

# The closest candidate is kept at each of these depths past the boundary, in units of the fast
# copy's noise. If the verifier rejects one, the next is there. The last is one that it accepted.
_DEPTHS = (0.0, 1.0, 3.0, 8.0, 24.0, torch.inf)
_LEAST_NOISE = 1e-4
# A search learns to exploit rounded weights, which shifts its boundary by up to twenty times the
# noise. After these shares of the steps, the verifier is asked by how much.
_CHECKS = {torch.bfloat16: (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.94), torch.float16: (0.85,)}


@dataclass(frozen=True)
class Shrinking(Search):
    """Keeps each row's closest 8-bit successes. An attempt may bring an earlier one's ``bias``."""

    task: Task
    keeps: ClassVar[tuple[str, ...]] = ("candidates", "distances", "bias")

    def start(self, rows: Rows, rngs: Generators) -> None:
        rows.candidates = to_bytes(rows.clean)[:, None].repeat(1, len(_DEPTHS), 1, 1, 1)
        rows.distances, rows.margins = (rows.full(torch.inf, len(_DEPTHS)) for _ in range(2))
        rows.depths = torch.tensor(_DEPTHS, device=rows.clean.device).repeat(len(rows), 1)
        rows.bias, rows.checks = getattr(rows, "bias", rows.full(0.0)), rows.full(0)
        if self.task.distance == "ciede2000":
            rows.lab = torch.stack(color.to_lab(rows.clean), 1)

    def observe(
        self,
        rows: Rows,
        engine: Engine,
        images: Tensor,
        logits: Tensor,
        distance: Tensor | None = None,
    ) -> Tensor:
        """Take note of 8-bit images, and return their margins: negative where they succeed."""
        margin = self.task.goal.margin(logits, rows.label) + rows.bias
        if images.is_cpu and not (margin < 0).any():
            return margin
        distance = self.measure(rows, images) if distance is None else distance
        closer = self._deep(rows, engine, margin[:, None]) & (distance[:, None] < rows.distances)
        rows.distances = torch.where(closer, distance[:, None], rows.distances)
        rows.margins = torch.where(closer, margin[:, None], rows.margins)
        if images.is_cpu:
            row, depth = closer.nonzero(as_tuple=True)
            rows.candidates[row, depth] = to_bytes(images)[row]
        else:  # indexing by a mask would stall the device
            where = closer[..., None, None, None]
            rows.candidates = torch.where(where, to_bytes(images)[:, None], rows.candidates)
        return margin

    def measure(self, rows: Rows, images: Tensor) -> Tensor:
        if self.task.distance == "ciede2000":
            return color.c2(rows.lab.unbind(1), images)
        return (length if self.task.distance == "l2" else peak)(images - rows.clean)

    def settle(self, rows: Rows, engine: Engine) -> None:
        """Verify the closest candidate now and then, and before a search stops on its account."""
        shares = rows.bias.new_tensor(_CHECKS.get(self.task.oracle(engine).dtype, ()))
        checks = torch.bucketize(rows.step / rows.steps, shares, right=True)
        unconfirmed = rows.distances[:, 0] < rows.distances[:, -1]
        due = unconfirmed & ((checks > rows.checks) | rows.done)
        if not len(at := due.nonzero()[:, 0]):
            return
        rows.checks[at], closest = checks[at], rows.candidates[at, 0]
        verdict = engine.verifier.judge(closest / LEVELS, rows.label[at], self.task.goal)
        rows.forward_passes[at] += verdict.passes
        rows.done[at] &= verdict.met
        rows.candidates[at[verdict.met], -1] = closest[verdict.met]
        confirmed = torch.where(verdict.met, rows.distances[at, 0], rows.distances[at, -1])
        rows.distances[at[~verdict.met], 0] = torch.inf
        if self.task.oracle(engine).rounded and not engine.random:
            shift = (verdict.margin - rows.margins[at, 0]).nan_to_num(0, 0, 0)
            limit = _DEPTHS[-2] * engine.oracle.noise
            rows.bias[at] += shift.clamp_(-limit, limit)
            rows.margins[at] += shift[:, None]
            too_shallow = ~self._deep(rows, engine, rows.margins)
            rows.distances[at] = rows.distances[at].masked_fill(too_shallow[at], torch.inf)
        rows.distances[at, -1] = confirmed

    def _deep(self, rows: Rows, engine: Engine, margins: Tensor) -> Tensor:
        return margins < -rows.depths * max(self.task.oracle(engine).noise, _LEAST_NOISE)


def distance_gradient(
    distance: Callable[[Tensor], Tensor], images: Tensor
) -> tuple[Tensor, Tensor]:
    variable = images.detach().requires_grad_()
    with torch.enable_grad():
        values = distance(variable)
        return values.detach(), torch.autograd.grad(values.sum(), variable)[0]
