"""The caller's model: borrowed in eval mode, read as logits, and given back as it was."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from feint.engine.memory import recycling_memory
from feint.engine.precision import tf32
from feint.errors import FeintError, one_line, unknown
from feint.models.classifier import device_of

_LOGIT_KEYS = ("logits", "logit", "out", "output", "scores")


class Subject:
    """Calls the model on float32 pixels and returns one float32 score per class."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.device = device_of(model)
        weights = (p.dtype for p in model.parameters() if p.is_floating_point())
        self.dtype = next(weights, torch.float32)

    def __call__(
        self, images: Tensor, layout: torch.memory_format = torch.preserve_format
    ) -> Tensor:
        # The copy protects our state from models that standardise their input in place.
        output = self.model(images.to(self.dtype, copy=True, memory_format=layout))
        return _logits(output, len(images)).float()

    def layer(self, name: str) -> nn.Module:
        network = getattr(self.model, "network", self.model)
        layers = {key: module for key, module in network.named_modules() if key}
        if name not in layers:
            raise unknown("layer", name, layers)
        return layers[name]


def choose_device(name: str | torch.device, model: nn.Module | None = None) -> torch.device:
    """``auto`` is where the given model already is, or else the best device there is."""
    if name == "auto":
        if model is not None:
            return device_of(model)
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise FeintError(f"The device {name} cannot be used: {one_line(error)}.") from None


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def borrow(model: nn.Module, device: torch.device, seed: int) -> Iterator[Subject]:
    """Freeze the model, and shield the caller's random and autograd state from it."""
    if device_of(model) != device:
        model = copy.deepcopy(model).to(device)
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module, _ in modes
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gpus = [device] if device.type == "cuda" else []
    try:
        model.eval()
        with (
            frozen(model),
            recycling_memory(),
            tf32(device),
            torch.random.fork_rng(gpus),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            subject = Subject(model)
            subject.device = device
            yield subject
    finally:
        for module, training in modes:
            module.training = training
        for module, name, buffer, values in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if not torch.equal(buffer, values):
                buffer.data = values


def _logits(output: Any, count: int) -> Tensor:
    if isinstance(getattr(output, "logits", None), Tensor):
        output = output.logits
    elif isinstance(output, Mapping):
        named = [output[key] for key in _LOGIT_KEYS if key in output]
        output = named[:1] or list(output.values())
    parts = output if isinstance(output, tuple | list) else [output]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    fitting = [
        tensor
        for tensor in tensors
        if tensor.ndim and len(tensor) == count and all(n == 1 for n in tensor.shape[2:])
    ]
    fitting = [tensor for tensor in fitting if tensor.ndim > 1] or fitting
    if len(fitting) != 1:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or type(output).__name__
        raise FeintError(
            f"For {count} images the model returned {shapes}; "
            "make it return one tensor of shape (images, classes)."
        )
    logits = fitting[0] if fitting[0].ndim == 2 else fitting[0].reshape(count, -1)
    if logits.shape[1] < 2:
        raise FeintError(
            "The model returns one score per image; for a binary logit z, "
            "make it return the two scores (0, z)."
        )
    return logits
