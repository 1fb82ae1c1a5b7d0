"""The least L∞ change, which on 8-bit images is a whole number of levels.

After each success the search tries one level fewer. A success at one level is the optimum, so it
stops there.
"""

from dataclasses import dataclass

import torch

from feint.attacks.minimal.auto.steering import Steering
from feint.engine import Engine, Generators, Rows
from feint.geometry.batch import LEVELS, dot, each, peak

_INERTIA, _COOLING = 0.3, 0.9
_PATIENCE = 12


@dataclass(frozen=True)
class LevelSearch(Steering):
    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.wanted = rows.previous = rows.change
        rows.radius, rows.age = rows.full(0.0), rows.full(0)

    def step(self, rows: Rows, engine: Engine) -> None:
        size = peak(rows.change)
        margin, gradient = self.probe(rows, engine, size)
        gradient = gradient * rows.mask
        sure = margin < -2 * self.task.oracle(engine).noise
        rows.done = rows.done | (sure & (size <= 1))

        # By the gradient: the levels to the boundary, and what this ball still has to give.
        sign = gradient.sign()
        per_level = dot(gradient, sign).clamp_min(1e-30)
        distance = margin / per_level
        unused = rows.radius - dot(gradient, rows.change) / per_level
        out_of_reach = (distance > unused) | (rows.age >= _PATIENCE)
        ceiling = rows.distances.amin(1) - 1
        grow = out_of_reach & (rows.radius < ceiling)
        growth = (distance - unused).clamp(rows.radius / 4, rows.radius * 3 + 8)
        grown = ceiling.minimum(rows.radius + growth.floor().clamp_min(1))
        shrunk = (size + distance.ceil()).clamp(size / 2, size - 1).ceil()
        radius = torch.where(sure, shrunk, torch.where(grow, grown, rows.radius)).clamp(1, LEVELS)
        scale = each(radius / rows.radius.clamp_min(1))
        rows.age = torch.where(radius != rows.radius, 0, rows.age + 1)
        rows.radius = radius

        # Strides fade while a radius lasts, and start large again now and then to leave a rut.
        stride = radius * _COOLING ** (rows.age % 30)
        wanted, previous = rows.wanted * scale, rows.previous * scale
        low, high = rows.low.maximum(-each(radius)), rows.high.minimum(each(radius))
        stepped = wanted.addcmul(sign, each(stride)).clamp_(low, high)
        inertia = each(_INERTIA * (rows.age > 0))
        rows.previous, rows.wanted = (
            wanted,
            stepped.lerp_(2 * wanted - previous, inertia).clamp_(low, high),
        )
        rows.change = rows.wanted.round()
