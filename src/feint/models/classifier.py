"""A network together with what is known about its input and its classes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from feint.errors import FeintError

Normalization = tuple[Sequence[float], Sequence[float]]
UNCHANGED: Normalization = ((0.0,), (1.0,))


@dataclass(frozen=True)
class Card:
    name: str
    size: tuple[int, int] | None = None
    resize: Callable[[Image.Image], Image.Image] | None = None
    class_names: Sequence[str] = ()
    code: str = ""
    """The name and text of the function that built it."""


class Classifier(nn.Module):
    """Standardises pixels in [0, 1] and passes them to ``network``."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, card: Card, normalization: Normalization = UNCHANGED
    ) -> None:
        super().__init__()
        self.network, self.card, self.normalization = network, card, normalization
        mean, std = normalization
        if min(std) <= 0 or not {len(mean), len(std)} <= {1, 3}:
            raise FeintError(
                "mean and std each take one number or three, and std must be positive."
            )
        self._standardises = any(mean) or set(std) != {1}
        for name, values in (("mean", mean), ("std", std)):
            buffer = torch.tensor(values, dtype=torch.float32, device=device_of(network))
            self.register_buffer(name, buffer.view(-1, 1, 1), persistent=False)
        self.training = network.training

    def forward(self, images: Tensor) -> Any:
        if self._standardises:
            images = ((images - self.mean) / self.std).to(images.dtype)
        return self.network(images)

    @property
    def channels(self) -> int:
        """1 for a network whose first convolution takes grey images, else 3."""
        first = next((m for m in self.network.modules() if isinstance(m, nn.Conv2d)), None)
        return 1 if first is not None and first.in_channels == 1 else 3


def device_of(model: nn.Module) -> torch.device:
    tensor = next(model.parameters(), next(model.buffers(), None))
    return torch.device("cpu") if tensor is None else tensor.device


def fingerprint(model: Classifier) -> str:
    """A hash of the model's weights, normalisation and, if it came from a file, code."""
    digest = hashlib.sha256(repr(model.normalization).encode())
    digest.update(model.card.code.encode())
    for name, tensor in model.network.state_dict().items():
        if isinstance(tensor, Tensor):
            flat = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
            digest.update(name.encode())
            digest.update(flat.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
