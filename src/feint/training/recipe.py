"""How long and how fast to train. The defaults are the FB-PGD paper's."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from feint.settings import Settings, number, within

# The epoch of each drop in the paper, and the share of a shorter run after which it comes instead.
_DROPS = ((60, 0.7), (90, 0.9))


@dataclass(frozen=True)
class Recipe(Settings):
    name = "training"

    epochs: int = within(200, 1)
    eps: float = 8 / 255
    lr: float | None = within(None, 0)
    """0.1, or 0.01 for SVHN."""
    batch_size: int | None = within(None, 2)
    """Over all workers. 128, or 60 for Feature Scattering."""
    momentum: float = within(0.9, 0, 1)
    weight_decay: float = within(2e-4, 0)
    drops: str | None = None
    """The epochs after which the rate falls tenfold, such as ``100,150``."""
    crop: bool = True
    flip: bool | None = None
    """On, except for SVHN's digits."""
    holdout: int | None = within(None, 1)
    """Training images kept aside to score each epoch. A tenth, and at most 500."""

    def completed(self, source: str, images: int, batch_size: int) -> "Recipe":
        """With every default that depends on the data or the defence filled in."""
        digits = re.search(r"svhn|_32x32\.mat", Path(source).name, re.IGNORECASE) is not None
        drops = ",".join(f"{min(epoch, share * self.epochs):g}" for epoch, share in _DROPS)
        defaults = {
            "lr": 0.01 if digits else 0.1,
            "batch_size": batch_size,
            "drops": drops,
            "flip": not digits,
            "holdout": max(1, min(500, images // 10)),
        }
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})  # type: ignore[arg-type]

    def rate(self, epoch: float) -> float:
        assert self.lr is not None and self.drops is not None
        drops = [number(drop, "A drop") for drop in self.drops.split(",") if drop]
        return self.lr * 0.1 ** sum(epoch >= drop for drop in drops)
