"""Frozen layers that compute only what an attack needs: the output and the input's gradient."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LAST = torch.channels_last
Pair = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


class _Filter:
    """A convolution whose weights are laid out for the processor once, not on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry, batch: int) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=_LAST), bias
        self.geometry, self.batch = geometry, batch
        self.packs = weight.is_cpu and torch.backends.mkldnn.is_available()

    def __call__(self, x: Tensor, relu: bool = False) -> Tensor:
        g = self.geometry
        if not self.packs:
            y = F.conv2d(x, self.weight, self.bias, g.stride, g.padding, g.dilation, g.groups)
            return y.relu_() if relu else y
        layout = g.padding, g.stride, g.dilation, g.groups
        if not self.weight.is_mkldnn:
            shape = self.batch, *x.shape[1:]
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *layout, shape)
        return torch.ops.mkldnn._convolution_pointwise.default(
            x, self.weight, self.bias, *layout, "relu" if relu else "none", [], ""
        )


class FrozenLayer:
    """A linear map, then optionally a ReLU."""

    relu: bool

    def __call__(self, x: Tensor) -> Tensor:
        return _Apply.apply(x, self) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        raise NotImplementedError


class FrozenConv(FrozenLayer):
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        relu: bool,
        dtype: torch.dtype,
        batch: int,
    ) -> None:
        self.geometry, self.relu, self.dtype = geometry, relu, dtype
        weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
        takes_pixels = weight.shape[1] <= 4 and geometry.groups == 1
        # bfloat16 cannot tell neighbouring grey levels apart, so pixels enter as a sum of two.
        self.splits = takes_pixels and dtype == torch.bfloat16
        self.filter = _Filter(
            torch.cat([weight, weight], 1) if self.splits else weight, bias, geometry, batch
        )
        self.weight: Tensor | None = None
        kernel, stride = weight.shape[2:], geometry.stride
        rest = kernel[0] - 1 - geometry.padding[0], kernel[1] - 1 - geometry.padding[1]
        plain = weight.is_cpu and geometry.dilation == (1, 1)
        if plain and stride == (1, 1) and min(rest) >= 0:
            flipped = weight.unflatten(0, (geometry.groups, -1)).transpose(1, 2).flatten(0, 1)
            reverse = Geometry(padding=rest, groups=geometry.groups)
            self.reverse = _Filter(flipped.flip(2, 3), None, reverse, batch)
        elif plain and takes_pixels and stride[0] == stride[1] > 1:
            self.reverse = _by_phase(weight, stride[0], batch)
        else:
            self.weight = weight.contiguous(memory_format=_LAST)

    def forward(self, x: Tensor) -> Tensor:
        rounded = x.to(self.dtype)
        if self.splits:
            rounded = torch.cat([rounded, (x - rounded).to(self.dtype)], 1)
        return self.filter(rounded.contiguous(memory_format=_LAST), self.relu)

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        g, gradient = self.geometry, gradient.contiguous(memory_format=_LAST)
        if self.weight is not None:
            like = torch.empty(shape, dtype=self.dtype, device=gradient.device, memory_format=_LAST)
            layout = g.stride, g.padding, g.dilation, False, (0, 0), g.groups
            return torch.ops.aten.convolution_backward.default(
                gradient, like, self.weight, None, *layout, (True, False, False)
            )[0]
        if g.stride == (1, 1):
            return self.reverse(gradient)
        whole = F.pixel_shuffle(self.reverse(gradient), g.stride[0])
        (top, left), (height, width) = g.padding, whole.shape[2:]
        return F.pad(whole, (-left, shape[3] + left - width, -top, shape[2] + top - height))


def _by_phase(weight: Tensor, stride: int, batch: int) -> _Filter:
    """A strided convolution's transpose, with one output channel for each phase of the stride.

    Three channels would leave most of the processor's vector lanes idle.
    """
    taps = [math.ceil(size / stride) for size in weight.shape[2:]]
    extra = [count * stride - size for count, size in zip(taps, weight.shape[2:], strict=True)]
    phases = F.pixel_unshuffle(F.pad(weight, (0, extra[1], 0, extra[0])), stride)
    geometry = Geometry(padding=(taps[0] - 1, taps[1] - 1))
    return _Filter(phases.transpose(0, 1).flip(2, 3), None, geometry, batch)


class FrozenNorm(FrozenLayer):
    """A BatchNorm with no convolution before it to fold into."""

    def __init__(self, scale: Tensor, shift: Tensor, relu: bool) -> None:
        self.scale, self.shift, self.relu = scale, shift, relu
        self.zeros, self.ones = torch.zeros_like(scale), torch.ones_like(scale)

    def forward(self, x: Tensor) -> Tensor:
        y = F.batch_norm(x, self.zeros, self.ones, self.scale, self.shift, eps=1e-30)
        return y.relu_() if self.relu else y

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return F.batch_norm(gradient, self.zeros, self.ones, self.scale, eps=1e-30)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLayer) -> Tensor:
        y = layer.forward(x)
        ctx.layer, ctx.shape, ctx.dtype = layer, x.shape, x.dtype
        if layer.relu:
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.layer.relu:
            gradient = torch.ops.aten.threshold_backward.default(gradient, *ctx.saved_tensors, 0)
        return ctx.layer.transposed(gradient, ctx.shape).to(ctx.dtype), None
