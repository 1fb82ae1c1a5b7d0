"""A user's own attack: any callable ``attack(model, images, labels)`` that returns images."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from feint.attacks.bounded.base import Arena, BallSearch, BoundedAttack
from feint.engine import Attempt, Case, Engine, Plan, Rows
from feint.engine.precision import tf32
from feint.errors import FeintError


class _Counting(nn.Module):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.model, self._subject = engine.subject.model, engine.subject
        self.forwards = self.backwards = 0
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        logits = self._subject(images)
        self.forwards += len(images)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.backwards += len(gradient)


@dataclass(frozen=True)
class _Call(BallSearch):
    attack: "Custom" = field(hash=False)  # a user's callable need not be hashable
    replayable = False

    def step(self, rows: Rows, engine: Engine) -> None:
        function, model = self.attack.function, _Counting(engine)
        offered = {"eps": self.threat.eps, "norm": self.threat.norm, "threat": self.threat}
        wanted = inspect.signature(function).parameters.keys() & offered.keys()
        with torch.enable_grad(), tf32(rows.clean.device, convolutions=True):
            points = function(
                model, rows.clean.clone(), rows.label.clone(), **{k: offered[k] for k in wanted}
            )
        if not isinstance(points, Tensor) or points.shape != rows.clean.shape:
            raise FeintError(f"The attack {self.attack} must return images shaped like its input.")
        points = points.detach().to(rows.clean)
        if not self.threat.contains(points, rows.clean).all():
            raise FeintError(
                f"The attack {self.attack} returned images outside [0, 1] or {self.threat}."
            )
        rows.forward_passes += round(model.forwards / len(rows))
        rows.backward_passes += round(model.backwards / len(rows))
        rows.best, rows.margin, rows.unverified = points, rows.full(-1.0), rows.full(True)


@dataclass(frozen=True)
class Custom(BoundedAttack):
    """The function is also given ``eps``, ``norm`` or ``threat`` if it has such a parameter."""

    name = "custom"
    passes = 0

    function: Callable

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def values(self) -> dict[str, str]:
        return {"function": str(self)}

    def plan(self, case: Case, arena: Arena) -> Plan:
        yield [Attempt(_Call(arena.threat, self), 1)]
