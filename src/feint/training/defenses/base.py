from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from feint.settings import Settings
from feint.training.learner import Learner


@dataclass(frozen=True)
class Defense(Settings):
    batch_size: ClassVar[int] = 128
    adversarial: ClassVar[bool] = True
    """Whether the best epoch is the most robust one, rather than the most accurate."""

    def loss(self, learner: Learner, images: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Standard(Defense):
    """Cross-entropy on clean images."""

    name = "standard"
    adversarial = False

    def loss(self, learner: Learner, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(learner.logits(images), labels)
