from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from feint.attacks import losses
from feint.engine import Rows
from feint.settings import within
from feint.training.defenses.base import Defense
from feint.training.learner import Learner


@dataclass(frozen=True)
class Madry(Defense):
    """Cross-entropy on PGD examples (Madry et al. 2018). ``stride`` is a share of the budget."""

    name = "madry"

    steps: int = within(10, 1)
    stride: float = within(0.25, 0)

    def loss(self, learner: Learner, images: Tensor, labels: Tensor) -> Tensor:
        with learner.crafting():
            start = learner.noisy(images).clamp_(0, 1)
            examples = self.craft(learner, Rows(clean=images, label=labels), start)
        return F.cross_entropy(learner.logits(examples), labels)

    def craft(self, learner: Learner, rows: Rows, start: Tensor) -> Tensor:
        return learner.attack(losses.cross_entropy, rows, start, self.steps, self.stride)
