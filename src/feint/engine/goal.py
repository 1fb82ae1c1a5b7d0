"""What counts as fooling the model."""

from dataclasses import dataclass

import torch
from torch import Tensor


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def lead(logits: Tensor, classes: Tensor) -> Tensor:
    """How far each row's class is ahead of the best other."""
    return pick(logits, classes) - without(logits, classes).amax(1)


@dataclass(frozen=True)
class Goal:
    """Leave the given class or, if ``targeted``, reach it, by ``confidence`` in the logits."""

    targeted: bool = False
    confidence: float = 0.0
    despite_tf32: bool = False
    """On a GPU, it must also hold with the rounding that torch's convolutions have by default."""

    def margin(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Negative where the goal is met; infinite where the logits are NaN."""
        ahead = lead(logits, classes)
        margin = (-ahead if self.targeted else ahead) + self.confidence
        return margin.nan_to_num(torch.inf, torch.inf, -torch.inf)


MISCLASSIFY = Goal()
