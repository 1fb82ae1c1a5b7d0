"""Per-image losses. An attack ascends them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.engine import Output, Rows
from feint.engine.goal import lead, pick, without


def log_odds_against(logits: Tensor, classes: Tensor) -> Tensor:
    """ln((1 - p) / p). Cross-entropy is its softplus, so their gradients point the same way.

    Unlike cross-entropy's, this gradient does not underflow when the model is confident.
    """
    return without(logits, classes).logsumexp(1) - pick(logits, classes)


def cross_entropy(output: Output, rows: Rows) -> Tensor:
    return log_odds_against(output.logits, rows.label)


def negative_margin(output: Output, rows: Rows) -> Tensor:
    return -lead(output.logits, rows.label)


def target_margin(output: Output, rows: Rows) -> Tensor:
    return pick(output.logits, rows.target) - pick(output.logits, rows.label)


def targeted_dlr(output: Output, rows: Rows) -> Tensor:
    """The difference-of-logits ratio; the plain difference below the four classes it needs."""
    if output.logits.shape[1] < 4:
        return target_margin(output, rows)
    top = output.logits.topk(4).values
    return target_margin(output, rows) / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


def feature_similarity(output: Output, rows: Rows) -> Tensor:
    return F.cosine_similarity(output.features, rows.guide)


def logit_direction(output: Output, rows: Rows) -> Tensor:
    return (output.logits * rows.direction).sum(1)


def cosine_decay(first: float, last: float, step: Tensor, steps: Tensor) -> Tensor:
    return last + (first - last) * (1 + torch.cos(math.pi * step / steps)) / 2
