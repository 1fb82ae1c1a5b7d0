"""From a stored image to the pixels that a model takes."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from feint.errors import FeintError, one_line
from feint.geometry.pictures import from_picture, to_picture

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".heic"}
MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**30
_RANGE_SLACK = 1e-4


@dataclass(frozen=True)
class Reading:
    """What the model expects of its images."""

    channels: int = 3
    size: tuple[int, int] | None = None
    resize: Callable[[Image.Image], Image.Image] | None = None
    """The model's own way to reach ``size``. By default: scale to cover it, and crop the middle."""
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def fit(self, picture: Image.Image) -> Image.Image:
        picture = picture.convert("L" if self.channels == 1 else "RGB")
        if self.size is None or (picture.height, picture.width) == self.size:
            return picture
        return self.resize(picture) if self.resize else ImageOps.fit(picture, self.size[::-1])

    def decode(self, encoded: bytes, name: str) -> Tensor:
        """An image file's pixels as a viewer shows them: uint8 (C, H, W)."""
        too_large = FeintError(f"The image {name} has more than {MAX_PIXELS:,} pixels, the limit.")
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                picture = Image.open(io.BytesIO(encoded))
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(picture, in_place=True)
            return from_picture(self.fit(_as_displayed(picture)))
        except Image.DecompressionBombError:
            raise too_large from None
        except Image.UnidentifiedImageError:
            raise FeintError(f"The file {name} is not an image that Pillow can read.") from None
        except (OSError, SyntaxError, ValueError) as error:
            raise FeintError(f"The image {name} is damaged: {one_line(error)}.") from None

    def fit_pixels(self, image: Tensor) -> Tensor:
        """Resize pixels that came as an array. Only resizing rounds them to 8 bits."""
        if self.size is None or image.shape[-2:] == self.size:
            return image
        return from_picture(self.fit(to_picture(image)))

    def to_unit_range(self, extremes: Tensor) -> Callable[[Tensor], Tensor]:
        """The map into [0, 1] for arrays whose channels span these values, if there is one."""
        low, high = float(extremes.min()), float(extremes.max())
        if not np.isfinite([low, high]).all():
            raise FeintError("The images contain NaN or infinite values.")
        if low >= -_RANGE_SLACK and high <= 1 + _RANGE_SLACK:
            return lambda image: image.float().clamp(0, 1)
        if self.mean is not None and self.std is not None:
            mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
            ends = extremes[..., None, None] * std + mean
            if (ends - 0.5).abs().max() <= 0.5 + _RANGE_SLACK:
                return lambda image: (image.float() * std + mean).clamp(0, 1)
        remedy = (
            "divide them by 255 or pass them as uint8"
            if low >= 0 and 8 < high <= 255
            else "if they are standardised, declare the mean and std that were used "
            "(mean= and std=, or --mean and --std)"
        )
        raise FeintError(f"Pixels must lie in [0, 1] but span [{low:.3g}, {high:.3g}]; {remedy}.")


def _as_displayed(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
        return Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
    if picture.mode == "F":
        raise ValueError("floating-point images have no agreed range, so save it with 8 bits")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA"))
    return picture
