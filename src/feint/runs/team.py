"""The processes that share one job, as started by ``torchrun``."""

import itertools
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

# Workers wait for each other at the end of a stage, and one image can take long.
_PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class Team:
    """By default, one process on its own."""

    rank: int = 0
    size: int = 1
    store: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        """Return when every worker has come this far."""
        self.share(None)

    def share(self, value: Any) -> Any:
        """The leader's value, once every worker has come this far."""
        if self.size == 1:
            return value
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values[0]

    def tickets(self) -> Iterator[int]:
        """0, 1, 2, …, each to whichever worker asks first, so that work is shared by its cost."""
        if self.size == 1:
            return itertools.count()
        counter = self.share(uuid.uuid4().hex)
        return (self.store.add(counter, 1) - 1 for _ in itertools.count())


@cache
def launched_team() -> Team:
    """Join the other workers if a launcher started several."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Team()
    store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl"
    if not dist.is_initialized():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    return Team(rank, size, store)
