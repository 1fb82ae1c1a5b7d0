"""Probes a model and puts the engine together around it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from feint.engine.batching import Batching, batch_size, is_out_of_memory
from feint.engine.diagnosis import Diagnosis, diagnose, take_sample
from feint.engine.fast import FastCopy, bfloat16_is_faster
from feint.engine.oracle import Oracle
from feint.engine.replay import Recorder
from feint.engine.subject import Subject
from feint.engine.verifier import Verifier
from feint.errors import FeintError
from feint.geometry.batch import dot, unit

# Relative error of the logits and cosine between the gradients that a fast copy must keep to.
_AGREEMENT = {torch.bfloat16: (0.05, 0.8), torch.float32: (1e-3, 0.99)}
_PASSES_TO_PAY_OFF, _PASSES_FOR_LAYOUT = 8, 1000
_SMALL_ACTIVATIONS = 2**13


@dataclass
class Engine:
    subject: Subject
    oracle: Oracle
    precise: Callable[[], Oracle]
    """An oracle in float32, for searches that rounding would mislead."""
    verifier: Verifier
    classes: int
    differentiable: bool
    random: bool
    findings: list[str]

    def recorder(self) -> Recorder | None:
        """For CUDA graphs, where the model allows them."""
        on_gpu = self.subject.device.type == "cuda"
        return Recorder(self.subject.device) if on_gpu and not self.random else None

    def description(self) -> dict[str, str | int]:
        """What the search runs on."""
        fast = self.oracle.fast
        path = f"fast copy, {str(fast.dtype).removeprefix('torch.')}" if fast else "plain model"
        device, size = str(self.subject.device), self.oracle.batching.size
        return {"device": device, "path": path, "batch_size": size}


def start_engine(
    subject: Subject,
    probe: Tensor,
    precision: str = "auto",
    bpda: str | None = None,
    passes: float = torch.inf,
) -> Engine:
    """``probe`` is a few clean images, and ``passes`` a guess at the work ahead."""
    probe = probe.to(subject.device)
    try:
        diagnosis = diagnose(subject, probe, bpda)
    except (FeintError, RuntimeError, MemoryError) as error:
        if len(probe) > 1 and is_out_of_memory(error.__cause__ or error):
            return start_engine(subject, probe[: len(probe) // 2], precision, bpda, passes)
        raise
    batching = Batching(batch_size(diagnosis.sample.tape, probe))
    tape = diagnosis.sample.tape
    dtypes = []
    if passes >= _PASSES_TO_PAY_OFF and subject.dtype == torch.float32:
        dtypes = [torch.float32]
        large = sum(call.result.numel() for call in tape.calls) > _SMALL_ACTIVATIONS * len(probe)
        if precision == "auto" and large and bfloat16_is_faster(subject.device):
            dtypes.insert(0, torch.bfloat16)

    def oracle_in(dtypes: list[torch.dtype]) -> Oracle:
        oracle = Oracle(subject, diagnosis, probe, batching)
        for dtype in dtypes:
            if _adopt(oracle, FastCopy(tape, dtype, batching.size), diagnosis, probe):
                break
        return oracle

    oracle = oracle_in(dtypes)
    verifier = Verifier(subject, batching, diagnosis.normalized, diagnosis.random)
    if oracle.fast and probe.is_cpu and passes >= _PASSES_FOR_LAYOUT:
        with suppress(RuntimeError):  # not every model can take this faster layout
            subject(probe, torch.channels_last)
            verifier.layout = torch.channels_last
    return Engine(
        subject,
        oracle,
        cache(lambda: oracle_in([torch.float32]) if oracle.rounded else oracle),
        verifier,
        classes=diagnosis.sample.logits.shape[1],
        differentiable=diagnosis.differentiable,
        random=diagnosis.random,
        findings=diagnosis.findings,
    )


def _adopt(oracle: Oracle, fast: FastCopy, diagnosis: Diagnosis, probe: Tensor) -> bool:
    """Give the oracle this fast copy if it agrees with the model."""
    plain = diagnosis.sample
    oracle.fast = fast
    try:
        sample = take_sample(lambda x: oracle.output(x).logits, probe, plain.logits.argmax(1))
    except Exception:  # whatever a model dislikes about the fast path, the plain one still works
        oracle.fast = None
        return False
    error = (sample.logits - plain.logits).nan_to_num(torch.inf)[plain.logits.isfinite()].abs()
    logits = plain.logits.nan_to_num(0, 0, 0)
    spread = (logits.amax(1) - logits.amin(1)).mean()
    ours, theirs = (unit(s.gradient.nan_to_num(0, 0, 0)) for s in (sample, plain))
    tolerance, cosine = _AGREEMENT[fast.dtype]
    agrees = bool((error <= tolerance * spread).all())
    if agrees and dot(ours, theirs).sum() >= cosine * dot(theirs, theirs).sum():
        oracle.noise = 2 * float(error.square().mean().nan_to_num().sqrt())
        return True
    oracle.fast = None
    return False
