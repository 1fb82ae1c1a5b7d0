"""Ways through masked gradients. Each wraps a forward pass and leaves its predictions alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feint.errors import FeintError

Forward = Callable[[Tensor], Tensor]

_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}
_SOFTMAXES |= {F.log_softmax, torch.log_softmax, Tensor.log_softmax}
_STEPS = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("round", "floor", "ceil", "trunc", "sign", "detach")
}
_STEPS_IN_PLACE = {Tensor.round_: torch.round, Tensor.floor_: torch.floor, Tensor.ceil_: torch.ceil}


class _Intercept(TorchFunctionMode):
    def __init__(self, handle: Callable[[Callable, tuple, dict], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return self._handle(func, args, kwargs or {})


def _with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    return value.detach() + (source - source.detach()).to(value.dtype)


def before_softmax(forward: Forward) -> Forward:
    """Logits for a model that returns probabilities or their logarithms."""

    def repaired(images: Tensor) -> Tensor:
        last: list[Tensor] = []

        def handle(func: Callable, args: tuple, kwargs: dict) -> Any:
            result = func(*args, **kwargs)
            if func in _SOFTMAXES and args:
                last[:] = args[0], result
            return result

        with _Intercept(handle):
            output = forward(images)
        if last and last[1].shape == output.shape and torch.equal(last[1].float(), output):
            return last[0].float()
        return as_logits(output)

    return repaired


def as_logits(scores: Tensor) -> Tensor:
    """The logarithm of probabilities; log-probabilities as they are."""
    return torch.where(scores.amin(1, keepdim=True) >= 0, scores.clamp_min(1e-37).log(), scores)


def from_last_linear(forward: Forward) -> Forward:
    """The output of the last linear layer, whatever the model does to it afterwards."""

    def repaired(images: Tensor) -> Tensor:
        last: list[Tensor] = []

        def handle(func: Callable, args: tuple, kwargs: dict) -> Any:
            result = func(*args, **kwargs)
            if func is F.linear:
                last[:] = [result.float().clone()]
            return result

        with _Intercept(handle):
            output = forward(images)
        return last[0] if last and last[0].shape == output.shape else output

    return repaired


def straight_through(forward: Forward) -> Forward:
    """Rounding, ``detach`` and ``no_grad`` pass gradients on unchanged."""

    def repaired(images: Tensor) -> Tensor:
        def handle(func: Callable, args: tuple, kwargs: dict) -> Any:
            with torch.enable_grad():
                stepped = func in _STEPS or func in _STEPS_IN_PLACE
                if not (stepped and args and args[0].requires_grad):
                    return func(*args, **kwargs)
                result = _STEPS_IN_PLACE.get(func, func)(*args, **kwargs)
                result = _with_gradient_of(result, args[0])
                return args[0].copy_(result) if func in _STEPS_IN_PLACE else result

        with _Intercept(handle):
            return forward(images)

    return repaired


def past_preprocessing(forward: Forward) -> Forward:
    """Whatever comes before the first layer with weights counts as the identity (BPDA)."""

    def repaired(images: Tensor) -> Tensor:
        waiting = [images]

        def handle(func: Callable, args: tuple, kwargs: dict) -> Any:
            if waiting and func in (F.conv2d, F.linear) and _trains(args):
                with torch.enable_grad():
                    args = _bridge(args[0], waiting.pop()), *args[1:]
            return func(*args, **kwargs)

        with _Intercept(handle):
            return forward(images)

    return repaired


def _trains(args: tuple) -> bool:
    return len(args) > 1 and isinstance(args[1], nn.Parameter)


def _bridge(processed: Tensor, images: Tensor) -> Tensor:
    if processed.numel() == images.numel():
        return _with_gradient_of(processed, images.reshape(processed.shape))
    if processed.ndim == 4 and processed.shape[:2] == images.shape[:2]:
        resized = F.interpolate(images, processed.shape[2:], mode="bilinear")
        return _with_gradient_of(processed, resized)
    return processed


def through_layer(forward: Forward, layer: nn.Module, name: str) -> Forward:
    """The named layer counts as the identity in the backward pass (Athalye et al. 2018)."""

    def repaired(images: Tensor) -> Tensor:
        entering: list[Tensor] = []

        def cut(_: nn.Module, args: tuple) -> tuple:
            entering.append(args[0])
            return args[0].detach().clone(), *args[1:]

        def rejoin(_: nn.Module, __: tuple, output: Any) -> Tensor:
            if not isinstance(output, Tensor) or output.shape != entering[-1].shape:
                raise FeintError(
                    f"BPDA needs a layer that keeps its input's shape; {name} does not."
                )
            return _with_gradient_of(output, entering.pop())

        with layer.register_forward_pre_hook(cut), layer.register_forward_hook(rejoin):
            return forward(images)

    return repaired


def without_graph(forward: Forward) -> Forward:
    """For models that refuse an input that tracks gradients, as ``Tensor.numpy`` does."""
    return lambda images: forward(images.detach())
