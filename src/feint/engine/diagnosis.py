"""Looks for what would mislead an attack, and picks the repairs that get past it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.engine import repairs
from feint.engine.fast import uses_batch_statistics
from feint.engine.goal import lead
from feint.engine.repairs import Forward
from feint.engine.subject import Subject
from feint.engine.tape import Tape
from feint.errors import FeintError, one_line
from feint.geometry.batch import peak

_NEXT = "To confirm the figure, evaluate the model without that step as well."
_REMEDIES: tuple[tuple[tuple[Callable[[Forward], Forward], ...], str], ...] = (
    ((repairs.straight_through,), "passed them straight through its rounding or detaching"),
    ((repairs.from_last_linear,), "took them at its last linear layer"),
    (
        (repairs.without_graph, repairs.past_preprocessing),
        "treated its preprocessing as the identity",
    ),
    (
        (
            repairs.without_graph,
            repairs.past_preprocessing,
            repairs.from_last_linear,
            repairs.straight_through,
        ),
        "took them between its first and last layers, straight through any rounding",
    ),
)


@dataclass
class Sample:
    """A recorded pass over the probe images, with the gradient of the leading class's margin."""

    logits: Tensor
    gradient: Tensor
    tape: Tape

    @property
    def informative(self) -> Tensor:
        """Which images have a gradient that an attack could follow."""
        finite = self.gradient.isfinite().flatten(1).float().mean(1)
        alive = (finite > 0.9) & (peak(self.gradient.nan_to_num(0, 0, 0)) > 0)
        return alive | self.logits.isnan().any(1)


@dataclass
class Diagnosis:
    forward: Forward
    """The model as attacks should see it."""
    sample: Sample
    normalized: bool
    """The model returns probabilities or their logarithms."""
    random: bool
    findings: list[str] = field(default_factory=list)

    @property
    def differentiable(self) -> bool:
        return bool(self.sample.informative.any())


def same_draws(device: torch.device) -> AbstractContextManager:
    """A random model's passes can be compared if each runs in such a context."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def take_sample(forward: Forward, images: Tensor) -> Sample:
    points = images.clone().requires_grad_()
    with same_draws(images.device), torch.enable_grad():
        with Tape() as tape:
            logits = forward(points)
        margin = lead(logits, logits.argmax(1)).sum()
        return Sample(logits.detach(), input_gradient(margin, points), tape)


def input_gradient(loss: Tensor, points: Tensor) -> Tensor:
    if not loss.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(loss, points, materialize_grads=True)[0]


def diagnose(subject: Subject, images: Tensor, bpda: str | None) -> Diagnosis:
    try:
        scores = subject(images)
    except FeintError:
        raise
    except Exception as error:
        size = "x".join(map(str, images.shape[1:]))
        raise FeintError(
            f"The model failed on images of shape {size}: {one_line(error)}."
        ) from error

    forward: Forward = subject
    if bpda:
        forward = repairs.through_layer(forward, subject.layer(bpda), bpda)
    if normalized := _is_normalized(scores):
        forward = repairs.before_softmax(forward)
    again = forward(images) if normalized else scores
    sample = _try(forward, images)
    if sample is None:
        forward = repairs.without_graph(forward)
        sample = take_sample(forward, images)
    spread = (sample.logits - again).nan_to_num(0, 0, 0).abs().max()
    rounding = max(1e-4, 4 * torch.finfo(subject.dtype).eps * images.is_cuda)
    random = bool(spread > rounding * again.nan_to_num(0, 0, 0).abs().max())

    diagnosis = Diagnosis(forward, sample, normalized, random)
    if normalized and bool(((scores == 0) | (scores == 1)).any()):
        diagnosis.findings.append(
            "The model's softmax is saturated, which hides its gradients. Feint attacked the "
            "logits behind it. Return logits, or other tools will overrate this model."
        )
    if not sample.informative.all():
        _unmask(diagnosis, images)
    if random:
        diagnosis.findings.append(
            "The model is random: it answers differently for the same image. Feint averaged "
            "gradients over several draws and judged each image by a vote of fresh ones. Report "
            "the figure as the accuracy of that vote."
        )
    if uses_batch_statistics(sample.tape):
        diagnosis.findings.append(
            "The model normalises with batch statistics even in eval mode, so an image's class "
            "depends on its batch mates and the figure may not repeat. Give its BatchNorm layers "
            "running statistics."
        )
    return diagnosis


def _is_normalized(scores: Tensor) -> bool:
    scores = scores[~scores.isnan().any(1)]
    totals = scores.sum(1) if bool((scores >= 0).all()) else scores.exp().sum(1)
    return len(scores) > 0 and bool(((totals - 1).abs() < 1e-3).all())


def _try(forward: Forward, images: Tensor) -> Sample | None:
    try:
        return take_sample(forward, images)
    except FeintError:
        raise
    except (RuntimeError, TypeError, NotImplementedError):
        return None


def _unmask(diagnosis: Diagnosis, images: Tensor) -> None:
    masked, original = diagnosis.sample, diagnosis.forward
    problem = "Gradients are masked: the model gives zero or NaN gradients."
    for steps, action in _REMEDIES:
        forward = original
        for step in steps:
            forward = step(forward)
        sample = _try(forward, images)
        if sample is None or not sample.informative.all():
            continue
        # The repaired model must still choose a class that the real one ranks first.
        chosen = masked.logits.gather(1, sample.logits.argmax(1, keepdim=True))[:, 0]
        if diagnosis.random or not bool((chosen < masked.logits.amax(1)).any()):
            diagnosis.forward, diagnosis.sample = forward, sample
            diagnosis.findings.append(f"{problem} Feint {action}. {_NEXT}")
            return
    diagnosis.findings.append(
        f"{problem} Feint found no way to restore them, and attacks without gradients are weak, "
        "so the true accuracy may be far lower. Name the layer that blocks them with --bpda."
    )
