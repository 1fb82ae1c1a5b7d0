"""Shuffled, augmented training batches."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feint.data import ImageSet
from feint.errors import FeintError
from feint.runs import Team
from feint.training.recipe import Recipe

_RESIDENT_BYTES = 2**30


class Batches:
    """Splits off the held-out images. A data set that fits is kept on the device."""

    def __init__(
        self, data: ImageSet, labels: np.ndarray, recipe: Recipe, seed: int, device: torch.device
    ) -> None:
        assert recipe.holdout and recipe.batch_size
        if len(labels) - recipe.holdout < 2:
            raise FeintError(f"{len(labels)} images are too few to hold out {recipe.holdout}.")
        self._data, self._recipe, self._seed, self._device = data, recipe, seed, device
        self._labels = torch.tensor(labels, device=device)
        order = np.random.default_rng(seed).permutation(len(labels))
        self.held_out, self.training = order[: recipe.holdout], order[recipe.holdout :]
        self.size = min(recipe.batch_size, len(self.training))
        self._resident = None
        if len(labels) * data.load(0).nbytes <= _RESIDENT_BYTES:
            parts = [data.read_as_stored(part) for part in data.batches(range(len(labels)))]
            self._resident = torch.cat(parts).to(device)

    def __len__(self) -> int:
        return len(self.training) // self.size

    def read(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        at = torch.tensor(indices).to(self._device, non_blocking=True)
        if self._resident is None:
            return self._data.read(indices.tolist()).to(self._device), self._labels[at]
        images = self._resident[at]
        return images / 255 if images.dtype == torch.uint8 else images, self._labels[at]

    def epoch(self, number: int, team: Team) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's share of each batch."""
        order = np.random.default_rng([self._seed, number]).permutation(self.training)
        for batch in order[: len(self) * self.size].reshape(len(self), self.size):
            images, labels = self.read(batch[team.rank :: team.size])
            yield augment(images, self._recipe.crop, bool(self._recipe.flip)), labels


def augment(images: Tensor, crop: bool, flip: bool) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half of them."""
    count, channels, height, width = images.shape
    reach = min(height, width) // 8 * crop
    padded = F.pad(images, (reach,) * 4)
    top, left = torch.randint(2 * reach + 1, (2, count, 1), device=images.device)
    down = top + torch.arange(height, device=images.device)
    across = left + torch.arange(width, device=images.device)
    if flip:
        mirrored = torch.rand(count, 1, device=images.device) < 0.5
        across = torch.where(mirrored, across.flip(1), across)
    places = (down[:, :, None] * padded.shape[3] + across[:, None]).view(count, 1, -1)
    return padded.flatten(2).gather(2, places.expand(-1, channels, -1)).view(images.shape)
