"""The threat model: every image within ``eps`` of the clean one, with pixels in [0, 1]."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feint.errors import FeintError, unknown
from feint.geometry.batch import LEVELS, each, length, peak, quantize, unit

NORMS = ("linf", "l2")


@dataclass(frozen=True)
class Threat:
    """An L∞ or L2 ball in pixel units. Methods take batches of shape (N, C, H, W)."""

    norm: str
    eps: float

    def __post_init__(self) -> None:
        if self.norm not in NORMS:
            raise unknown("norm", self.norm, NORMS)
        if not 0 <= self.eps < math.inf:
            raise FeintError(f"eps must be zero or more, such as 8/255, not {self.eps:g}.")
        if self.norm == "linf" and self.eps >= 1:
            raise FeintError(
                f"eps is measured on pixels in [0, 1], so {self.eps:g} allows any image; "
                f"for {self.eps:g} grey levels write {self.eps:g}/255."
            )

    def __str__(self) -> str:
        return f"{'L∞' if self.norm == 'linf' else 'L2'} {self.budget}"

    @property
    def budget(self) -> str:
        """``eps`` as people write it."""
        levels = round(self.eps * LEVELS, 2)
        if self.norm == "linf" and levels and abs(levels - self.eps * LEVELS) < 1e-6:
            return f"{levels:g}/255"
        return f"{self.eps:g}"

    def per_value(self, values: int) -> float:
        """The typical change of one of an image's values when the whole budget is spent."""
        return self.eps if self.norm == "linf" else self.eps / math.sqrt(values)

    def size(self, change: Tensor) -> Tensor:
        return peak(change) if self.norm == "linf" else length(change)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that raises a linear function most."""
        return gradient.sign() if self.norm == "linf" else unit(gradient)

    def project(self, points: Tensor, clean: Tensor) -> Tensor:
        if self.norm == "linf":
            return points.clamp(clean - self.eps, clean + self.eps).clamp_(0, 1)
        change = points - clean
        shrink = (self.eps / length(change).clamp_min(1e-12)).clamp_max(1)
        return torch.addcmul(clean, change, each(shrink)).clamp_(0, 1)

    def advance(
        self, points: Tensor, gradient: Tensor, size: Tensor | float, clean: Tensor
    ) -> Tensor:
        """One projected step of steepest ascent."""
        stride = each(size) if isinstance(size, Tensor) else size
        return self.project(self.steepest(gradient).mul_(stride).add_(points), clean)

    def coast(
        self, stepped: Tensor, points: Tensor, previous: Tensor, inertia: Tensor, clean: Tensor
    ) -> Tensor:
        """Blend a step from ``points`` with a repeat of the move that led there."""
        return self.project(stepped.lerp(points.mul(2).sub_(previous), each(inertia)), clean)

    def noise(self, shape: torch.Size, rng: np.random.Generator) -> Tensor:
        """One image's change, uniform in the ball."""
        if self.norm == "linf":
            return torch.from_numpy((rng.random(shape, dtype=np.float32) * 2 - 1) * self.eps)
        direction = torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
        return direction * (self.eps * rng.random() ** (1 / shape.numel()) / direction.norm())

    def contains(self, points: Tensor, clean: Tensor) -> Tensor:
        """Membership, allowing for float32 rounding."""
        in_range = peak(points - 0.5) <= 0.5
        return in_range & (self.size(points - clean) <= self.eps * (1 + 1e-5) + 2e-7)

    def on_grid(self, points: Tensor, clean: Tensor) -> Tensor:
        """Nearby 8-bit images, rounded inward where plain rounding would leave the ball."""
        nearest = quantize(points)
        inward = nearest - (nearest - clean).sign() / LEVELS
        if self.norm == "linf":
            outside = (nearest - clean).abs() > self.eps + 2e-7
        else:
            grew = (nearest - clean).abs() > (points - clean).abs()
            outside = grew & each(~self.contains(nearest, clean))
        return quantize(torch.where(outside, inward, nearest))
