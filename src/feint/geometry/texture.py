"""Where an image is busy enough to hide a change."""

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.geometry.batch import LEVELS


def texture(images: Tensor) -> Tensor:
    """The standard deviation of each value's 3x3 neighbourhood, per channel, in 8-bit levels."""
    # On whole levels the sums are exact, so equal neighbourhoods tie exactly on every device.
    levels = F.pad((images * LEVELS).round(), (1, 1, 1, 1), mode="replicate")
    total, squares = (F.avg_pool2d(v, 3, 1, divisor_override=1) for v in (levels, levels * levels))
    return (9 * squares - total * total).clamp_min(0).sqrt() / 9


def texture_mask(images: Tensor, ratio: float, per_pixel: bool = False) -> Tensor:
    """True on the most textured ``ratio`` of each image's values. Ties go to the earlier one."""
    scores = texture(images)
    if per_pixel:
        scores = scores.mean(1, keepdim=True)
    order = scores.flatten(1).argsort(dim=1, descending=True, stable=True)
    kept = order[:, : round(ratio * order.shape[1])]
    mask = torch.zeros_like(order, dtype=torch.bool).scatter_(1, kept, True)
    return mask.view(scores.shape).expand_as(images)
