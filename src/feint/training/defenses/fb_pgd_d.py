from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks import losses
from feint.engine import Rows
from feint.engine.taps import POOLED
from feint.training.defenses.madry import Madry
from feint.training.learner import Learner


@dataclass(frozen=True)
class FBPGDD(Madry):
    """Madry's training on FB-PGD examples, each aimed at a batch mate of another class."""

    name = "fb-pgd-d"

    def craft(self, learner: Learner, rows: Rows, start: Tensor) -> Tensor:
        other_class = rows.label[:, None] != rows.label
        guides = (other_class + torch.rand(other_class.shape, device=start.device)).argmax(1)
        rows.guide = learner.look(rows.clean, POOLED).features[guides]
        loss = losses.feature_similarity
        return learner.attack(loss, rows, start, self.steps, self.stride, POOLED)
