"""``auto``: Feint's own search for the smallest change, in each of the three distances."""

from dataclasses import dataclass

import torch

from feint.attacks.minimal.auto.levels import LevelSearch
from feint.attacks.minimal.auto.whitened import EuclideanSearch, PerceptualSearch
from feint.attacks.minimal.base import DISTANCES, MinimalAttack, Task, Waves
from feint.engine import Attempt, Case
from feint.geometry.texture import texture_mask
from feint.settings import within


@dataclass(frozen=True)
class MinimalAuto(MinimalAttack):
    """The default. A ``ratio`` under 1 confines it to Aho-λ's texture mask.

    For CIEDE2000, ``flat_limit`` caps each pixel's ΔE where the image is flat, as on sky and skin,
    and the cap rises with texture. 0 lifts it, and minimises C2 alone.
    """

    name = "auto"
    distances = DISTANCES
    takes_mask = True

    ratio: float = within(1.0, 0, 1)
    flat_limit: float = within(0.5, 0)

    def search(self, case: Case, task: Task) -> Waves:
        mask = torch.ones_like(case.image, dtype=torch.bool) if case.mask is None else case.mask
        if self.ratio < 1:
            mask = mask & texture_mask(case.image[None], self.ratio)[0]
        search = {
            "ciede2000": PerceptualSearch(task, self.flat_limit),
            "l2": EuclideanSearch(task),
            "linf": LevelSearch(task),
        }[task.distance]
        return (yield [Attempt(search, self.steps, mask=mask)])
