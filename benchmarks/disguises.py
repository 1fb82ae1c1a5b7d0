"""The same classifier, disguised in ways that mislead gradient attacks."""

import copy
import io

import numpy as np
import torch
from PIL import Image
from torch import nn

from tests.toys import Wrapped


class RippledHead(nn.Module):
    """Adds ripples too small to change a prediction, and too steep for a gradient to see past."""

    def __init__(self, head):
        super().__init__()
        self.head = head
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("waves", 1e4 * torch.randn(head.weight.shape, generator=generator))

    def forward(self, features):
        return self.head(features) + 0.005 * torch.sin(features @ self.waves.T)


def with_rippled_head(model, name="classifier"):
    model = copy.deepcopy(model)
    setattr(model, name, RippledHead(getattr(model, name)))
    return model


def through_jpeg(images, quality=90):
    decoded = []
    for image in (images.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        decoded.append(np.asarray(Image.open(buffer)))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).to(images) / 255


DISGUISES = {
    "logits x1000": lambda model: Wrapped(model, after=lambda z: 1000 * z),
    "saturated softmax": lambda model: Wrapped(model, after=lambda z: (1000 * z).softmax(1)),
    "input on 64 levels": lambda model: Wrapped(model, before=lambda x: (63 * x).round() / 63),
    "misleading head": with_rippled_head,
    "detached output": lambda model: Wrapped(model, after=torch.Tensor.detach),
    "JPEG at quality 90": lambda model: Wrapped(model, before=through_jpeg),
    "input noise": lambda model: Wrapped(model, before=lambda x: x + 0.02 * torch.randn_like(x)),
}
