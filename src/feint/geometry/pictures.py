"""Between tensors of shape (C, H, W) and Pillow's images."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.geometry.batch import to_bytes


def to_picture(image: Tensor) -> Image.Image:
    """From uint8, or from floats in [0, 1]."""
    levels = image if image.dtype == torch.uint8 else to_bytes(image)
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def from_picture(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).copy())


def encode(image: Tensor, format: str, **options: object) -> bytes:
    to_picture(image).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()
