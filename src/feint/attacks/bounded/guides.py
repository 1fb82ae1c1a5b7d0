"""Images of other classes, whose features FB-PGD imitates."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feint.engine import Case, Engine
from feint.engine.taps import POOLED
from feint.errors import FeintError

_CACHE_BYTES = 2**28
_SMALLEST_POOL, _LARGEST_POOL = 100, 1000


class Guides:
    """A pool of images spread evenly over the evaluated ones. Features are computed once."""

    def __init__(
        self,
        engine: Engine,
        read: Callable[[Sequence[int]], Tensor],
        labels: np.ndarray | None,
        reach: int,
    ) -> None:
        self._engine, self._read, self._labels = engine, read, labels
        self.indices = np.linspace(0, reach - 1, min(reach, _LARGEST_POOL)).round().astype(int)
        self._features: dict[tuple[str, int], Tensor] = {}
        self._heads: dict[int, Tensor] = {}

    @staticmethod
    def reach(evaluated: int, available: int) -> int:
        """How many of a data set's first images the pool is drawn from."""
        return min(available, max(evaluated, _SMALLEST_POOL))

    def images(self, places: Sequence[int] | np.ndarray) -> Tensor:
        return self._read(self.indices[places].tolist()).to(self._engine.subject.device)

    @cached_property
    def labels(self) -> np.ndarray:
        if self._labels is not None:
            return self._labels[self.indices]
        blocks = range(0, len(self.indices), self._engine.oracle.batching.size)
        predictions = [self._engine.verifier.predict(self._block(start)) for start in blocks]
        return torch.cat(predictions).cpu().numpy()

    def others(self, case: Case) -> np.ndarray:
        """The places in the pool of the images of another class."""
        return np.flatnonzero(self.labels != case.label)

    def draw(self, case: Case, count: int) -> list[int]:
        if not len(others := self.others(case)):
            raise FeintError(
                "FB-PGD needs images of another class as targets, but these are all of one class; "
                "add some, or use another attack."
            )
        return case.rng.choice(others, count).tolist()

    def features(self, place: int, layer: str) -> Tensor:
        size = self._engine.oracle.batching.size
        key = layer, place - place % size
        if key not in self._features or len(self._features[key]) <= place % size:
            block = self._engine.oracle.look(self._block(key[1]), layer).features
            while len(self._features) * block.nbytes > _CACHE_BYTES:
                del self._features[next(iter(self._features))]
            self._features[key] = block
        return self._features[key][place % size]

    def linear_head(self, samples: int) -> Tensor:
        """The best linear map from pooled features to logits: (classes, features)."""
        if samples not in self._heads:
            rng, size = np.random.default_rng(0), min(samples, self._engine.oracle.batching.size)
            outputs = []
            for start in range(0, samples, size):
                # Blends and noise make a few images span as many directions as many would.
                first, second = (self.images(p) for p in rng.choice(len(self.indices), (2, size)))
                noise = torch.from_numpy(rng.standard_normal(first.shape, np.float32) * 0.02)
                blend = (first.lerp(second.flip(3), start / samples / 3) + noise.to(first)).clamp(
                    0, 1
                )
                outputs.append(self._engine.oracle.look(blend, POOLED))
            logits, features = (
                torch.cat(o).nan_to_num(0, 0, 0).double() for o in zip(*outputs, strict=True)
            )
            self._heads[samples] = _ridge(
                features - features.mean(0), logits - logits.mean(0)
            ).float()
        return self._heads[samples]

    def _block(self, start: int) -> Tensor:
        stop = min(len(self.indices), start + self._engine.oracle.batching.size)
        return self.images(np.arange(start, stop))


def _ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Solved over the samples, of which there are few, rather than over the features."""
    gram = inputs @ inputs.T
    gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-30)
    # On a GPU, loading the solver would take longer than solving on the host.
    return torch.linalg.solve(gram.cpu(), outputs.cpu()).to(inputs).T @ inputs
