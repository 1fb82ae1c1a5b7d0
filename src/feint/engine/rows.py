"""A table of tensors that share their first dimension."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

COUNTS = ("forward_passes", "backward_passes", "blind_passes")
"""What the oracle counts for each row. A blind pass is one whose gradient was zero or NaN."""


class Rows(SimpleNamespace):
    """The state of several attempts: one attribute per quantity, one row per attempt."""

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, which: Tensor | slice | list[int]) -> "Rows":
        if isinstance(which, slice):
            return Rows(**{name: column[which] for name, column in vars(self).items()})
        if isinstance(which, list):
            which = torch.tensor(which, device=next(iter(vars(self).values())).device)
        return Rows(**{name: column.index_select(0, which) for name, column in vars(self).items()})

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return Rows(**{name: torch.cat([vars(p)[name] for p in parts]) for name in vars(parts[0])})

    def full(self, value: float | bool, *shape: int) -> Tensor:
        """A new column."""
        return torch.full((len(self), *shape), value, device=self.label.device)

    def start_counts(self) -> None:
        vars(self).update({name: self.full(0) for name in COUNTS})

    def update(self, where: Tensor, **columns: Tensor) -> None:
        """Take new values in the rows where the flag is set."""
        for name, new in columns.items():
            old = vars(self)[name]
            vars(self)[name] = torch.where(where.view(-1, *[1] * (old.ndim - 1)), new, old)
