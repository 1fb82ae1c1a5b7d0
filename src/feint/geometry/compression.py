"""Lossy changes that an adversarial image may meet on its way to the model."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.errors import FeintError
from feint.geometry.batch import LEVELS, to_bytes


def to_picture(image: Tensor) -> Image.Image:
    return Image.fromarray(to_bytes(image).permute(1, 2, 0).squeeze(2).cpu().numpy())


def encode(image: Tensor, format: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    to_picture(image).save(buffer, format, **options)
    return buffer.getvalue()


def jpeg(images: Tensor, quality: int) -> Tensor:
    """The images after a round trip through Pillow's JPEG at this quality."""
    if not 1 <= quality <= 100:
        raise FeintError(f"JPEG quality must be from 1 to 100, not {quality}.")
    pictures = [Image.open(io.BytesIO(encode(image, "JPEG", quality=quality))) for image in images]
    stacked = torch.from_numpy(np.stack([np.atleast_3d(picture) for picture in pictures]))
    return stacked.permute(0, 3, 1, 2).contiguous().to(images) / LEVELS


def reduce_bit_depth(images: Tensor, bits: int, perc: bool = False) -> Tensor:
    """The images on 2**bits levels, or with ``perc`` on PerC's multiples of 2**(8 - bits)."""
    if not 1 <= bits <= 8:
        raise FeintError(f"Bit depth must be from 1 to 8, not {bits}.")
    spacing = 2 ** (8 - bits) / LEVELS if perc else 1 / (2**bits - 1)
    return (images / spacing).round() * spacing
