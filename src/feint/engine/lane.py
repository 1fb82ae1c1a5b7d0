"""All live attempts of one search, as one table of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.engine.assembly import Engine
from feint.engine.attempts import Attempt, Case, Search
from feint.engine.batching import repeating_last
from feint.engine.replay import Named, Recorder, Replay
from feint.engine.rows import COUNTS, Rows

# On a GPU, looking at results stalls the queue of kernels, so it is done every few steps, and
# less often once every attempt has run for long.
STEPS_PER_LOOK = {"cpu": (1, 1), "cuda": (4, 32)}
_SHARE_PER_LOOK = 0.2


@dataclass(eq=False)
class Seat:
    case: Case
    serial: int
    """The attempt's number among those of its image."""
    remaining: int
    taken: int = 0


Departure = tuple[Seat, dict[str, Any]]


class Lane:
    def __init__(self, search: Search, engine: Engine, recorder: Recorder | None) -> None:
        self._search, self._engine = search, engine
        self._seats: list[Seat] = []
        self._parts: list[Rows] = []
        self._waiting: list[tuple[Seat, Attempt]] = []
        self._lengths: set[int] = set()
        self._pads = engine.subject.device.type == "cuda" and search.replayable
        self._step: Callable[[Named], Named] = _stepper(search, engine)
        if recorder and search.replayable:
            self._step = Replay(self._step, recorder)

    def __len__(self) -> int:
        return len(self._seats) + len(self._waiting)

    def add(self, case: Case, serial: int, attempt: Attempt) -> None:
        self._waiting.append((Seat(case, serial, attempt.steps), attempt))

    def restore(self, case: Case, serial: int, saved: dict[str, Any]) -> None:
        self._parts.append(Rows(**saved["table"])[saved["at"] : saved["at"] + 1])
        self._seats.append(Seat(case, serial, saved["remaining"]))

    def snapshot(self) -> list[Departure]:
        """What ``restore`` needs for each attempt that has begun."""
        if self._seats:
            self._parts = [Rows.join(self._parts)]
        return [
            (seat, {"table": vars(self._parts[0]), "at": at, "remaining": seat.remaining})
            for at, seat in enumerate(self._seats)
        ]

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for part in self._parts for column in vars(part).values())

    def advance(self) -> list[Departure]:
        """Take the steps up to the next look. Returns the attempts that ended, with outcomes."""
        if self._waiting:
            self._start()
        rows, count = Rows.join(self._parts), len(self._seats)
        if self._pads:
            rows = rows[repeating_last(count, self._length_for(count), rows.label.device)]
        columns, steps = vars(rows), self._steps_to_look()
        for _ in range(steps):
            columns = self._step(columns)
        rows = Rows(**columns)[:count] if self._pads else Rows(**columns)
        for seat in self._seats:
            seat.remaining, seat.taken = seat.remaining - steps, seat.taken + steps
        self._search.settle(rows, self._engine)
        return self._retire(rows)

    def _start(self) -> None:
        seats = [seat for seat, _ in self._waiting]
        fields = [
            {"clean": seat.case.image, "label": seat.case.label, "steps": attempt.steps}
            | attempt.fields
            for seat, attempt in self._waiting
        ]
        rows = Rows()
        for name, first in fields[0].items():
            values: list[Any] = [row[name] for row in fields]
            column = torch.stack(values) if isinstance(first, Tensor) else torch.tensor(values)
            setattr(rows, name, column.to(self._engine.subject.device))
        rows.start_counts()
        rows.step, rows.done, rows.hit = rows.full(0), rows.full(False), rows.full(False)
        keys = ((*seat.case.key, seat.serial + 1) for seat in seats)
        self._search.start(rows, map(np.random.default_rng, keys))
        self._parts.append(rows)
        self._seats += seats
        self._waiting = []

    def _length_for(self, count: int) -> int:
        """A length that is already in use if that wastes little, since a new one needs a graph."""
        batching = self._engine.oracle.batching
        tight = batching.padded(count)
        roomy = max(tight, min(batching.cheap, batching.size)) if self._lengths else tight
        length = min((n for n in self._lengths if count <= n <= roomy), default=roomy)
        self._lengths.add(length)
        return length

    def _steps_to_look(self) -> int:
        fewest, most = STEPS_PER_LOOK.get(self._engine.subject.device.type, (1, 1))
        patience = int(_SHARE_PER_LOOK * min(seat.taken for seat in self._seats))
        return min(max(fewest, patience), most, *(seat.remaining for seat in self._seats))

    def _retire(self, rows: Rows) -> list[Departure]:
        seats = self._seats
        status = torch.stack([vars(rows)[name] for name in ("hit", "done", *COUNTS)])
        hits, done, *counts = status.tolist()
        hitting = [at for at, hit in enumerate(hits) if hit]
        reported = _cells(rows, hitting, ("best", *self._search.reports))
        for at, notes in zip(hitting, reported, strict=True):
            if (case := seats[at].case).adversarial is None:
                case.adversarial = notes.pop("best")
                case.notes |= notes

        staying, leaving = [], []
        for at, seat in enumerate(seats):
            if seat.case.adversarial is None and seat.remaining and not done[at]:
                staying.append(at)
                continue
            leaving.append(at)
            for name, column in zip(COUNTS, counts, strict=True):
                seat.case.counts[name] += column[at]
        outcomes = _cells(rows, leaving, self._search.keeps)
        self._seats = [seats[at] for at in staying]
        self._parts = [rows[staying] if leaving else rows] if staying else []
        return [(seats[at], outcome) for at, outcome in zip(leaving, outcomes, strict=True)]


def _stepper(search: Search, engine: Engine) -> Callable[[Named], Named]:
    def step(columns: Named) -> Named:
        rows = Rows(**columns)
        search.step(rows, engine)
        rows.step = rows.step + 1
        return vars(rows)

    return step


def _cells(rows: Rows, places: list[int], names: tuple[str, ...]) -> list[dict[str, Any]]:
    """These rows' values: numbers as numbers, vectors on the host, images where they are."""
    if not places or not names:
        return [{} for _ in places]
    chosen = vars(Rows(**{name: vars(rows)[name] for name in names})[places]).values()
    columns = [
        c.tolist() if c.ndim == 1 else torch.ops.aten.unbind_copy(c.cpu() if c.ndim == 2 else c)
        for c in chosen
    ]
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)]
