"""The least CIEDE2000 or L2 change.

Near a pixel's colour ΔE² ≈ δᵀGδ, so the least C2 is a least-L2 problem in whitened coordinates,
and CIEDE2000 itself stays out of the loop. The search turns a direction toward G⁻¹g, sets its
length by Newton steps on the margin, and rounds to the colours that are nearest under G.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.losses import cosine_decay
from feint.attacks.minimal.auto.steering import Steering
from feint.attacks.minimal.shrinking import distance_gradient
from feint.engine import Engine, Generators, Rows
from feint.geometry import color, lattice
from feint.geometry.batch import LEVELS, dot, each
from feint.geometry.texture import texture

# Saturated colours have directions that G rates as almost free, far beyond where it holds.
_RIDGE = 1e-3
_FROZEN = 1e4
# Past this root-mean-square ΔE, G is too rough and the real distance corrects it.
_FAR = 0.8
# Each level of texture hides this much more ΔE, as a share of the limit on flat ground.
_COVER = 0.5
_EVENNESS = 4
_CUSHION = 8
# How far the direction turns, and the share by which the radius may move: at first, and at last.
_TURN, _RESIZE = (2.1, 0.025), (0.15, 0.006)
_MOMENTUM = 0.3
# Where gradients are strong the model also bends most, so those regions turn more slowly.
_DAMPING, _REGION, _MEMORY = 0.42, 5, 10
_FAR_DAMPING = 0.35
# A gradient at less than this cosine to the direction means that the turns are too sharp.
_ALIGNED = 0.24
# The least and the most that the radius grows in a step, until the first success.
_GROWTH = 0.1, 0.4


@dataclass(frozen=True)
class EuclideanSearch(Steering):
    """The search for G = I. The last four methods are where another metric differs."""

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.direction, rows.radius = torch.zeros_like(rows.change), rows.full(0.0)
        rows.velocity, rows.activity = rows.direction, torch.zeros_like(rows.change[:, :1])
        rows.agility, rows.far = rows.full(0.5), rows.full(False)

    def step(self, rows: Rows, engine: Engine) -> None:
        distance, correction = self.assess(rows)
        margin, gradient = self.probe(rows, engine, distance)
        # Aiming past the boundary at first leaves candidates that rounding cannot undo.
        cushion = _CUSHION * self.task.oracle(engine).noise * (1 - rows.step / rows.steps) ** 2
        steepest = self.whiten(rows, gradient)
        strength = (gradient * steepest).sum(1, keepdim=True).clamp_min_(0)
        slope = strength.flatten(1).sum(1).sqrt().clamp_min(1e-30)
        pull = steepest.div_(each(slope)).add_(correction)
        rows.velocity = pull.lerp_(rows.velocity, _MOMENTUM)

        alignment = dot(rows.direction, gradient) / slope
        adapted = rows.agility * torch.exp(0.5 * (alignment - _ALIGNED))
        rows.update(rows.step > 0, agility=adapted.clamp(0.1, 1))
        turn = rows.agility * (_TURN[0] + (_TURN[1] - _TURN[0]) * rows.step / rows.steps)
        # Only what pulls sideways is damped, which leaves the optimum where it was.
        sideways = rows.velocity.addcmul(rows.direction, each(alignment.clamp_min(0)), value=-1)
        direction = rows.direction.addcmul(sideways, _damping(rows, strength).mul_(each(turn)))
        rows.direction = direction.div_(each(self.length(rows, direction).clamp_min(1e-12)))

        rows.radius = _resized(rows, (margin + cushion) / slope / 2)
        rounded = self.round(rows, rows.direction * each(rows.radius))
        rows.change = rounded.clamp_(rows.low, rows.high)

    def assess(self, rows: Rows) -> tuple[Tensor, Tensor | float]:
        """The distance of the current image, and what to add to the pull for the metric's error."""
        return self.length(rows, rows.change), 0.0

    def length(self, rows: Rows, change: Tensor) -> Tensor:
        return dot(change, change).sqrt()

    def whiten(self, rows: Rows, gradient: Tensor) -> Tensor:
        return gradient * rows.mask

    def round(self, rows: Rows, change: Tensor) -> Tensor:
        return change.round_()


@dataclass(frozen=True)
class PerceptualSearch(EuclideanSearch):
    flat_limit: float

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        eye = torch.eye(rows.clean.shape[1], device=rows.clean.device)[:, :, None, None]
        rows.cover = 1 + _COVER * texture(rows.clean).mean(1, keepdim=True)
        stiffness = _RIDGE + _FROZEN * ~rows.mask[:, None]
        rows.metric = color.local_metric(rows.clean) + eye * stiffness
        rows.inverse = lattice.invert(rows.metric) * (rows.mask[:, None] & rows.mask[:, :, None])
        rows.costs = lattice.corner_costs(rows.metric)

    def assess(self, rows: Rows) -> tuple[Tensor, Tensor | float]:
        rough = self.length(rows, rows.change)
        rows.far = far = rough > _FAR * rows.cover[0].numel() ** 0.5
        if far.is_cpu and not far.any():
            return rough, 0.0

        def real(change: Tensor) -> Tensor:
            colors = color.to_lab((rows.levels + change) / LEVELS)
            squares = color.squared_difference(rows.lab.unbind(1), colors)
            squares = squares + _RIDGE * (change * change).sum(1)
            return squares.flatten(1).sum(1).clamp_min(1e-12).sqrt()

        exact, gradient = distance_gradient(real, rows.change)
        outward = self.whiten(rows, gradient)
        outward /= each(dot(gradient, outward).sqrt().clamp_min(1e-12))
        # The direction now settles where the real distance, not G, grows along the gradient.
        correction = rows.change / each(rough.clamp_min(1e-12)) - outward
        return torch.where(far, exact, rough), correction * each(far)

    def length(self, rows: Rows, change: Tensor) -> Tensor:
        return dot(change, lattice.apply(rows.metric, change)).sqrt()

    def whiten(self, rows: Rows, gradient: Tensor) -> Tensor:
        return lattice.apply(rows.inverse, gradient)

    def round(self, rows: Rows, change: Tensor) -> Tensor:
        clipped = lattice.clip(change, rows.low, rows.high, rows.inverse)
        if self.flat_limit:
            # Where the change has to be large all over, the limit only keeps it even.
            typical = rows.radius / rows.cover[0].numel() ** 0.5
            limit = rows.cover * each((_EVENNESS * typical).clamp_min(self.flat_limit))
            squares = (clipped * lattice.apply(rows.metric, clipped)).sum(1, keepdim=True)
            clipped *= (limit * squares.clamp_min_(1e-12).rsqrt_()).clamp_max_(1)
        return lattice.nearest(clipped, rows.metric, rows.costs)


def _damping(rows: Rows, strength: Tensor) -> Tensor:
    relative = strength / strength.mean((1, 2, 3), keepdim=True).clamp_min(1e-37)
    regional = F.avg_pool2d(F.pad(relative, (_REGION // 2,) * 4), _REGION, 1)
    rows.activity = rows.activity.lerp(regional, each(1 / (rows.step + 1).clamp_max(_MEMORY)))
    damping = (rows.activity + 0.1).log_().mul_(-_DAMPING).exp_()
    # Far from the image, the metric's own bends matter more than the model's.
    return damping.masked_fill_(each(rows.far), _FAR_DAMPING)


def _resized(rows: Rows, newton: Tensor) -> Tensor:
    radius, limit = rows.radius, rows.radius * cosine_decay(*_RESIZE, rows.step, rows.steps)
    tracking = (newton + 0.2 * limit * newton.sign()).clamp(-limit, limit)
    # Far from the boundary the slope says little, and a leap lands where gradients are noise.
    hurry = (100 / rows.steps).clamp(1, 2.5)
    growing = newton.clamp(_GROWTH[0] * hurry * radius, _GROWTH[1] * hurry * radius)
    # A change that rounds away entirely tells nothing at all.
    growing = torch.where(rows.change.flatten(1).any(1), growing, newton.maximum(radius))
    farthest = LEVELS * rows.change[0].numel() ** 0.5
    found = rows.distances.amin(1).isfinite()
    return (radius + torch.where(found, tracking, growing)).clamp_max(farthest)
