"""Frozen layers that compute only what an attack needs: the output and the input's gradient."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LAST = torch.channels_last
Pair = tuple[int, int]
_packings: dict[tuple, bytes] = {}


def pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


@dataclass(frozen=True)
class Geometry:
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


class _Filter:
    """A convolution whose weights are laid out for the processor once, not on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=_LAST), bias
        self.geometry = geometry
        self.packs = weight.is_cpu and torch.backends.mkldnn.is_available()
        aligned = geometry.groups == 1 and weight.shape[0] % 8 == weight.shape[1] % 8 == 0
        self.fuses = weight.is_cuda and not torch.version.hip and weight.itemsize == 2 and aligned
        self._layout = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
        self._by_input: dict[torch.Size, Tensor] = {}
        self._by_packing: dict[bytes, Tensor] = {}

    def __call__(self, x: Tensor, relu: bool = False) -> Tensor:
        if self.packs:
            if (weight := self._by_input.get(x.shape)) is None:
                weight = self._by_input[x.shape] = self._packed_for(x.shape)
            return torch.ops.mkldnn._convolution_pointwise.default(
                x, weight, self.bias, *self._layout, "relu" if relu else "none", [], ""
            )
        g = self.geometry
        arguments = x, self.weight, self.bias, g.stride, g.padding, g.dilation, g.groups
        if relu and self.fuses:
            return torch.cudnn_convolution_relu(*arguments)
        y = F.conv2d(*arguments)
        return y.relu_() if relu else y

    def _packed_for(self, shape: torch.Size) -> Tensor:
        """oneDNN's choice depends on the batch and the threads. A wrong one is far slower."""
        weight, mkldnn = self.weight, torch.ops.mkldnn
        problem = weight.shape, weight.dtype, self._layout, shape, torch.get_num_threads()
        if _packings.get(problem) not in self._by_packing:
            packed = mkldnn._reorder_convolution_weight(weight, *self._layout, shape)
            _packings[problem] = mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._by_packing.setdefault(_packings[problem], packed)
        return self._by_packing[_packings[problem]]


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
    ) -> None:
        self.geometry, self.relu, self.dtype = geometry, relu, dtype
        weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
        takes_pixels = weight.shape[1] <= 4 and geometry.groups == 1
        # 16 bits would round away a small change to a pixel, so each enters as a sum of two.
        self.splits = takes_pixels and dtype != torch.float32
        self.filter = _Filter(
            torch.cat([weight, weight], 1) if self.splits else weight, bias, geometry
        )
        self.weight: Tensor | None = None
        kernel, stride = weight.shape[2:], geometry.stride
        rest = kernel[0] - 1 - geometry.padding[0], kernel[1] - 1 - geometry.padding[1]
        plain = weight.is_cpu and geometry.dilation == (1, 1)
        # With a stride, torch's own backward pass is very slow for one channel to a group.
        self.spreads = stride != (1, 1) and weight.shape[1] == 1 < geometry.groups
        if plain and (stride == (1, 1) or self.spreads) and min(rest) >= 0:
            flipped = weight.unflatten(0, (geometry.groups, -1)).transpose(1, 2).flatten(0, 1)
            reverse = Geometry(padding=rest, groups=geometry.groups)
            self.reverse = _Filter(flipped.flip(2, 3), None, reverse)
        elif plain and takes_pixels and stride[0] == stride[1] > 1:
            self.reverse = _by_phase(weight, stride[0])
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
        if self.spreads:
            sides = zip(shape[2:], g.padding, self.reverse.weight.shape[2:], strict=True)
            size = *gradient.shape[:2], *(side + 2 * pad - taps + 1 for side, pad, taps in sides)
            spread = torch.empty(size, dtype=self.dtype, memory_format=_LAST).zero_()
            spread[:, :, :: g.stride[0], :: g.stride[1]] = gradient
            return self.reverse(spread)
        if g.stride == (1, 1):
            return self.reverse(gradient)
        whole = F.pixel_shuffle(self.reverse(gradient), g.stride[0])
        (top, left), (height, width) = g.padding, whole.shape[2:]
        return F.pad(whole, (-left, shape[3] + left - width, -top, shape[2] + top - height))


def _by_phase(weight: Tensor, stride: int) -> _Filter:
    """A strided convolution's transpose, with one output channel for each phase of the stride.

    Three channels would leave most of the processor's vector lanes idle.
    """
    taps = [math.ceil(size / stride) for size in weight.shape[2:]]
    extra = [count * stride - size for count, size in zip(taps, weight.shape[2:], strict=True)]
    phases = F.pixel_unshuffle(F.pad(weight, (0, extra[1], 0, extra[0])), stride)
    geometry = Geometry(padding=(taps[0] - 1, taps[1] - 1))
    return _Filter(phases.transpose(0, 1).flip(2, 3), None, geometry)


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


@dataclass
class Blur(FrozenLayer):
    """A centred average. It is its own transpose, which is much faster than torch's backward."""

    kernel: Pair
    padding: Pair
    relu = False

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, self.kernel, 1, self.padding)

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self.forward(gradient)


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
