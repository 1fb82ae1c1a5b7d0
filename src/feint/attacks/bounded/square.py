"""The Square attack (Andriushchenko et al. 2020), a random search that needs no gradient."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from feint.attacks.bounded.base import Arena, BallSearch, BoundedAttack
from feint.engine import Attempt, Case, Engine, Generators, Plan, Rows
from feint.geometry.batch import each, length, unit
from feint.settings import within

_FIRST_SHARE = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_DRAWS = 5  # per query, besides a sign for each channel: two corners and an orientation


@dataclass(frozen=True)
class SquareSearch(BallSearch):
    queries: int
    pace: float = 1.0
    """How many times faster than published the squares shrink."""

    keeps = ("margin",)

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        shape, device = rows.clean.shape[1:], rows.clean.device
        generators = list(rngs)
        first = _stripes if self.threat.norm == "linf" else _tiles
        change = torch.stack([first(shape, rng) for rng in generators]).to(device)
        rows.point = (rows.clean + self.threat.eps * change).clamp_(0, 1)
        rows.level = rows.full(torch.inf)
        size = self.queries + 1, _DRAWS + shape[0]
        draws = [rng.random(size, np.float32) for rng in generators]
        rows.draws = torch.from_numpy(np.stack(draws)).to(device)

    def step(self, rows: Rows, engine: Engine) -> None:
        draws = rows.draws[torch.arange(len(rows), device=rows.step.device), rows.step]
        halvings, sides, bumps = _schedule(self.threat.norm, rows.clean.shape[2:], draws.device)
        stage = torch.bucketize((rows.step - 1) * self.pace, halvings)
        window = _Window(sides[stage], draws[:, :2], rows.clean.shape[2:])
        signs = (draws[:, _DRAWS:, None, None] < 0.5) * 2.0 - 1
        if self.threat.norm == "linf":
            push = window.mask * (signs * (2 * self.threat.eps) * each(rows.step > 0))
            proposal = self.threat.project(push.add_(rows.point), rows.clean)
        else:
            bump = window.place(bumps[stage, (draws[:, 4] < 0.5).long()]) * signs
            donor = _Window(sides[stage], draws[:, 2:4], rows.clean.shape[2:])
            proposal = self._move_mass(rows, window.mask, donor.mask, bump)
        # Single squares change the margin by less than bfloat16 can show.
        margin = self.observe(rows, proposal, engine.fine().logits(rows, proposal))
        rows.update(margin < rows.level, point=proposal, level=margin)

    def _move_mass(self, rows: Rows, window: Tensor, donor: Tensor, bump: Tensor) -> Tensor:
        """Empty the donor square, and spend what that frees on a bump in the other one."""
        change, both = rows.point - rows.clean, torch.maximum(window, donor)
        inside = change * window
        shape = bump + inside / (_by_channel(inside) + 1e-12)
        unspent = (self.threat.eps**2 - length(change) ** 2).clamp_min(0) / change.shape[1]
        size = (each(unspent) + _by_channel(change * both) ** 2).sqrt()
        moved = change * (1 - both) + shape * (size / (_by_channel(shape) + 1e-12))
        proposal = (rows.clean + self.threat.eps * unit(moved)).clamp_(0, 1)
        return torch.where(each(rows.step > 0), proposal, rows.point)


class _Window:
    """One square for each row."""

    def __init__(self, side: Tensor, corner: Tensor, size: torch.Size) -> None:
        self._offsets, inside = [], []
        for axis, extent in enumerate(size):
            start = (corner[:, axis] * (extent - side + 1)).long()
            offset = torch.arange(extent, device=side.device) - start[:, None]
            self._offsets.append(offset.clamp_min(0))
            inside.append(((offset >= 0) & (offset < side[:, None])).float())
        self.mask = inside[0][:, None, :, None] * inside[1][:, None, None, :]

    def place(self, patterns: Tensor) -> Tensor:
        """Shift patterns from the top left corner into the squares."""
        down, across = self._offsets
        shifted = patterns.take_along_dim(down[:, :, None], 1).take_along_dim(across[:, None], 2)
        return shifted[:, None] * self.mask


@cache
def _schedule(norm: str, size: torch.Size, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """When the share of the image halves, the side at each stage, and L2's bump both ways up."""
    stages = range(len(_HALVINGS) + 1)
    sides = [round(math.sqrt(_FIRST_SHARE / 2**stage * size.numel())) for stage in stages]
    sides = [min(max(side, 1) if norm == "linf" else max(side, 3) | 1, *size) for side in sides]
    bumps = torch.zeros(len(sides), 2, *size)
    for stage, side in enumerate(sides if norm == "l2" else ()):
        bumps[stage, :, :side, :side] = torch.stack([_bump(side), _bump(side).T])
    halvings = torch.tensor(_HALVINGS, dtype=torch.float32, device=device)
    return halvings, torch.tensor(sides, device=device), bumps.to(device)


def _bump(side: int) -> Tensor:
    """A peak beside a trough, of length 1."""

    def peak(height: int) -> Tensor:
        down, across = (torch.arange(n).sub(n // 2).abs() for n in (height, side))
        rings = 1 / torch.arange(1, side // 2 + 2) ** 2
        values = rings.flip(0).cumsum(0).flip(0)[torch.maximum(down[:, None], across)]
        return values / values.norm()

    whole = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return whole / whole.norm()


def _stripes(shape: torch.Size, rng: np.random.Generator) -> Tensor:
    return torch.tensor(rng.choice([-1, 1], (shape[0], 1, shape[2]))).float().expand(shape)


def _tiles(shape: torch.Size, rng: np.random.Generator) -> Tensor:
    side = max(min(shape[1:]) // 5, 1)
    change, bump, margin = torch.zeros(shape), _bump(side), min(shape[1:]) % side // 2
    for top in range(margin, shape[1] - side + 1, side):
        for left in range(margin, shape[2] - side + 1, side):
            signs = torch.tensor(rng.choice([-1, 1], (shape[0], 1, 1)))
            turned = bump.T if rng.random() < 0.5 else bump
            change[:, top : top + side, left : left + side] = signs * turned
    return change / change.norm()


def _by_channel(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(2, 3), keepdim=True)


@dataclass(frozen=True)
class Square(BoundedAttack):
    """Changes one random square at a time, and keeps the changes that lower the margin."""

    name = "square"

    queries: int = within(5000, 1)

    def plan(self, case: Case, arena: Arena) -> Plan:
        yield [Attempt(SquareSearch(arena.threat, self.queries), self.queries + 1)]
