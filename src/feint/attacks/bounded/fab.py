"""The targeted Fast Adaptive Boundary attack (Croce and Hein 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks import losses
from feint.attacks.bounded.base import Arena, BallSearch, BoundedAttack, against_rivals
from feint.engine import Case, Engine, Generators, Plan, Rows
from feint.geometry.batch import dot, each
from feint.settings import within

_OVERSHOOT, _BACKTRACK, _MAX_BIAS = 1.05, 0.9, 0.1
_NEWTON_STEPS = 6


def move_to_plane(points: Tensor, normal: Tensor, gap: Tensor, norm: str) -> Tensor:
    """The smallest change within [0, 1] that raises ``normal · points`` by ``gap``."""
    direction = normal * each(gap.sign())
    weight, sign = direction.abs(), direction.sign()
    room = (sign.clamp_min(0) - points).abs_()
    speed = sign.abs() if norm == "linf" else weight
    pull = weight * speed
    # The gain is concave and piecewise linear in the time, so Newton's method needs no sort.
    time = torch.zeros_like(gap)
    for _ in range(_NEWTON_STEPS):
        spare = torch.addcmul(room, speed, each(time), value=-1).clamp_min_(0)
        missing = gap.abs() - dot(weight, room - spare)
        time = (time + missing / dot(pull, spare.sign_()).clamp_min(1e-20)).clamp(0, 1e20)
    return sign * torch.minimum(speed * each(time), room)


@dataclass(frozen=True)
class BoundaryWalk(BallSearch):
    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.point = rows.clean

    def step(self, rows: Rows, engine: Engine) -> None:
        threat, point, clean = self.threat, rows.point, rows.clean
        _, value, normal = engine.oracle.gradient(rows, point, losses.target_margin)
        value = value.nan_to_num(0, 0, 0)
        from_here = move_to_plane(point, normal, -value, threat.norm)
        from_clean = move_to_plane(clean, normal, dot(normal, point - clean) - value, threat.norm)
        near, far = (threat.size(move).clamp_min(1e-8) for move in (from_here, from_clean))
        bias = each((near / (near + far)).clamp_max(_MAX_BIAS))
        point = point.add(from_here, alpha=_OVERSHOOT)
        point = point.lerp_(clean.add(from_clean, alpha=_OVERSHOOT), bias).clamp_(0, 1)

        inside = threat.size(point - clean) <= threat.eps
        crossed = self.observe(rows, point, engine.oracle.logits(rows, point), inside) < 0
        rows.point = clean.lerp(point, each(torch.where(crossed, _BACKTRACK, 1.0)))


@dataclass(frozen=True)
class FABT(BoundedAttack):
    """Walks along the boundary to each likely wrong class, toward the clean image."""

    name = "fab-t"

    steps: int = within(100, 1)
    targets: int = within(9, 1)

    def plan(self, case: Case, arena: Arena) -> Plan:
        yield from against_rivals(case, BoundaryWalk(arena.threat), self.steps, self.targets)
