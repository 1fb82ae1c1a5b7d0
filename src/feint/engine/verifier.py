"""The only judge of success: the caller's own model, at its own precision."""

from typing import NamedTuple

import torch
from torch import Tensor

from feint.engine.batching import Batching, repeating_last
from feint.engine.goal import MISCLASSIFY, Goal
from feint.engine.precision import tf32
from feint.engine.repairs import as_logits
from feint.engine.subject import Subject

NO_CLASS = -1
"""The prediction for an image whose logits are NaN."""

# A random model is fooled if it errs on most of a few draws and then on 40 of 64 fresh ones,
# which an image that is right half of the time manages once in 30.
_SCREEN, _VOTES, _QUORUM = 8, 64, 40
# A lead this small, relative to the logits, can flip with the batch size or the processor.
_ROUNDING = 4e-6


class Verdict(NamedTuple):
    met: Tensor
    margin: Tensor
    prediction: Tensor
    passes: Tensor


class Verifier:
    def __init__(
        self, subject: Subject, batching: Batching, normalized: bool = False, random: bool = False
    ) -> None:
        self._subject, self._batching = subject, batching
        self._normalized, self._random = normalized, random
        self.layout = torch.contiguous_format

    def predict(self, images: Tensor) -> Tensor:
        """Each image's class; for a random model, the most frequent one."""
        draws = [self._scores(images) for _ in range(_VOTES if self._random else 1)]
        votes = [scores.argmax(1).masked_fill(scores.isnan().any(1), NO_CLASS) for scores in draws]
        return torch.stack(votes).mode(0).values

    def judge(self, images: Tensor, classes: Tensor, goal: Goal = MISCLASSIFY) -> Verdict:
        if not self._random:
            return self._judge_once(images, classes, goal)
        verdict = self._vote(images, classes, goal, _SCREEN, _SCREEN // 2 + 1)
        if len(likely := verdict.met.nonzero()[:, 0]):
            final = self._vote(images[likely], classes[likely], goal, _VOTES, _QUORUM)
            verdict.passes[likely] += final.passes
            verdict.met[likely], verdict.prediction[likely] = final.met, final.prediction
        return verdict

    def _vote(
        self, images: Tensor, classes: Tensor, goal: Goal, draws: int, quorum: int
    ) -> Verdict:
        votes = [self._judge_once(images, classes, goal) for _ in range(draws)]
        met, margin, prediction, passes = map(torch.stack, zip(*votes, strict=True))
        return Verdict(
            met.sum(0) >= quorum, margin.median(0).values, prediction.mode(0).values, passes.sum(0)
        )

    def _judge_once(self, images: Tensor, classes: Tensor, goal: Goal) -> Verdict:
        verdict = self._verdict(self._scores(images), classes, goal)
        if not (goal.despite_tf32 and images.is_cuda):
            return verdict
        other = self._verdict(self._scores(images, in_tf32=True), classes, goal)
        margin = verdict.margin.maximum(other.margin)
        return Verdict(verdict.met & other.met, margin, verdict.prediction, 2 * verdict.passes)

    def _verdict(self, scores: Tensor, classes: Tensor, goal: Goal) -> Verdict:
        logits = as_logits(scores) if self._normalized else scores
        margin = goal.margin(logits, classes)
        clear = margin < -_ROUNDING * logits.nan_to_num(0, 0, 0).abs().amax(1)
        # An exact tie is settled as the caller's argmax would settle it.
        tied = (margin == 0) & ((scores.argmax(1) == classes) == goal.targeted)
        return Verdict(clear | tied, margin, scores.argmax(1), torch.ones_like(classes))

    def _scores(self, images: Tensor, in_tf32: bool = False) -> Tensor:
        count = len(images)
        if images.is_cuda:
            images = images[repeating_last(count, self._batching.padded(count), images.device)]
        with tf32(images.device, convolutions=in_tf32):
            (scores,) = self._batching.map(
                len(images), lambda part: [self._subject(images[part], self.layout)]
            )
        return scores[:count]
