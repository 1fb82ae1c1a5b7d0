"""Differentiable CIELAB and CIEDE2000 (Sharma, Wu and Dalal 2005).

Hues are kept as unit vectors rather than angles. That needs one arctangent instead of two and no
case analysis, and leaves no singular point at black, grey or zero change.
"""

import math
from functools import cache

import torch
from torch import Tensor

_XYZ = (
    (0.4124564, 0.3575761, 0.1804375),
    (0.2126729, 0.7151522, 0.0721750),
    (0.0193339, 0.1191920, 0.9503041),
)
_KNEE = (6 / 29) ** 3
_TINY = 1e-12

Lab = tuple[Tensor, Tensor, Tensor]


def to_lab(images: Tensor) -> Lab:
    """The L, a and b planes of sRGB (or grey) images of shape (N, C, H, W)."""
    curved = _power((images.clamp_min(0.04045) + 0.055) / 1.055, 2.4)
    linear = torch.where(images > 0.04045, curved, images / 12.92).expand(-1, 3, -1, -1)
    ratios = _to_white_ratios(images.dtype, images.device) @ linear.flatten(2)
    roots = _power(ratios.clamp_min(_KNEE), 1 / 3)
    compressed = torch.where(ratios > _KNEE, roots, ratios * (841 / 108) + 4 / 29)
    x, y, z = compressed.unflatten(2, images.shape[2:]).unbind(1)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def squared_difference(first: Lab, second: Lab) -> Tensor:
    """ΔE₀₀² between two colours, element by element."""
    (light1, a1, b1), (light2, a2, b2) = first, second
    stretch = 1.5 - 0.5 * _vividness((_hypot(a1, b1) + _hypot(a2, b2)) / 2)
    a1, a2 = a1 * stretch, a2 * stretch
    chroma1, chroma2 = _hypot(a1, b1), _hypot(a2, b2)
    chroma = (chroma1 + chroma2) / 2

    cos1, sin1, cos2, sin2 = a1 / chroma1, b1 / chroma1, a2 / chroma2, b2 / chroma2
    cos, sin = _mean_hue(cos1, sin1, cos2, sin2)
    # The chord between the two hues, 2 sin(Δh / 2), lies at right angles to their mean.
    chord = (sin2 - sin1) * cos - (cos2 - cos1) * sin

    light_scale, chroma_scale, hue_scale, rotation = _weights(
        (light1 + light2) / 2, chroma, cos, sin
    )
    light = (light2 - light1) / light_scale
    saturation = (chroma2 - chroma1) / chroma_scale
    hue = (chroma1 * chroma2).sqrt() * chord / hue_scale
    return light * light + saturation * saturation + hue * (hue + rotation * saturation)


def delta_e(first: Tensor, second: Tensor) -> Tensor:
    """The CIEDE2000 difference at each pixel of two batches of images: (N, H, W)."""
    return squared_difference(to_lab(first), to_lab(second)).clamp_min(_TINY**2).sqrt()


def c2(reference: Lab, images: Tensor) -> Tensor:
    """The root of the summed ΔE₀₀² over each image's pixels."""
    total = squared_difference(reference, to_lab(images)).flatten(1).sum(1)
    return total.clamp_min(_TINY**2).sqrt()


def local_metric(images: Tensor) -> Tensor:
    """For each pixel the matrix G with ΔE₀₀² ≈ δᵀGδ, δ in 8-bit levels: (N, C, C, H, W)."""
    light, a, b = to_lab(images)
    stretch = 1.5 - 0.5 * _vividness(_hypot(a, b))
    chroma = _hypot(a * stretch, b)
    # Grey has no hue, and there every hue gives the same metric.
    cos, sin = _normalized(a * stretch + 1e-4, b)
    light_scale, chroma_scale, hue_scale, rotation = _weights(light, chroma, cos, sin)

    columns = []
    for nudge in torch.eye(images.shape[1], device=images.device)[:, :, None, None] / 510:
        above, below = to_lab(images + nudge), to_lab(images - nudge)
        d_light, d_a, d_b = (up - down for up, down in zip(above, below, strict=True))
        saturation = (d_a * stretch * cos + d_b * sin) / chroma_scale
        hue = (d_b * cos - d_a * stretch * sin) / hue_scale
        # Completing the square folds the rotation term into a plain sum of squares.
        skewed = saturation + rotation / 2 * hue, (1 - rotation**2 / 4).sqrt() * hue
        columns.append(torch.stack([d_light / light_scale, *skewed], 1))
    factor = torch.stack(columns, 1)
    return (factor[:, :, None] * factor[:, None]).sum(3)


@cache
def _to_white_ratios(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or the cached matrix could not take part in gradients
        matrix = torch.tensor(_XYZ, dtype=dtype, device=device)
        return matrix / matrix.sum(1, keepdim=True)


def _weights(
    light: Tensor, chroma: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """S_L, S_C, S_H and R_T at a colour."""
    offset = (light - 50) ** 2
    angle = torch.atan2(sin, cos)
    hue_term = (
        1
        - 0.17 * torch.cos(angle - math.radians(30))
        + 0.24 * torch.cos(2 * angle)
        + 0.32 * torch.cos(3 * angle + math.radians(6))
        - 0.20 * torch.cos(4 * angle - math.radians(63))
    )
    from_blue = (torch.rad2deg(angle).remainder(360) - 275) / 25
    # The clamp keeps the exponential out of the slow subnormal range.
    bump = torch.exp(-(from_blue * from_blue).clamp_max(30))
    rotation = -2 * _vividness(chroma) * torch.sin(math.radians(60) * bump)
    light_scale = 1 + 0.015 * offset * (20 + offset).rsqrt()
    return light_scale, 1 + 0.045 * chroma, 1 + 0.015 * chroma * hue_term, rotation


def _mean_hue(cos1: Tensor, sin1: Tensor, cos2: Tensor, sin2: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos1 + cos2, sin1 + sin2
    with torch.no_grad():
        # Opposite hues have no bisector; the standard turns 90° on from the smaller angle.
        opposite = cos * cos + sin * sin < torch.finfo(cos.dtype).eps
        upper = torch.where((sin1 > 0) | ((sin1 == 0) & (cos1 > 0)), 1.0, -1.0) * opposite
        extra_cos, extra_sin = -sin1 * upper + opposite * 1e-9, cos1 * upper
    return _normalized(cos + extra_cos, sin + extra_sin)


def _normalized(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    inverse = (x * x + y * y + _TINY**2).rsqrt()
    return x * inverse, y * inverse


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    return (a * a + b * b + _TINY).sqrt()


def _vividness(chroma: Tensor) -> Tensor:
    """√(C⁷ / (C⁷ + 25⁷))."""
    power = _power(chroma.clamp_min(0.05) / 25, 3.5)
    return power * (1 + power * power).rsqrt()


def _power(base: Tensor, exponent: float) -> Tensor:
    # Several times faster than pow, forward and backward.
    return (base.log() * exponent).exp()
