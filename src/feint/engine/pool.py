"""The pool of live attempts.

An attack on one image is a *plan*: a generator that yields waves of attempts and is sent their
outcomes. The pool steps the attempts of many images as one batch. An image leaves at its first
verified hit, and the next image takes its place.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from feint.engine.assembly import Engine
from feint.engine.rows import COUNTS, Rows

# On a GPU, looking at results stalls the queue of kernels, so it is done every few steps.
STEPS_PER_LOOK = {"cpu": 1, "cuda": 4}


@dataclass(eq=False)
class Case:
    """One image under attack."""

    index: int
    image: Tensor
    label: int
    """The class to leave or, for a targeted attack, to reach."""
    key: tuple[int, ...]
    """Seeds all its randomness."""
    mask: Tensor | None = None
    adversarial: Tensor | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.key)


class Search:
    """An algorithm that advances many attempts at once. Equal searches share a batch.

    Rows begin with ``clean``, ``label``, ``step``, ``done``, ``hit``, the pass counts and the
    attempt's own fields. A row ends after its ``steps``, or when ``done`` is set. Setting ``hit``
    ends the whole image, with ``best`` as its adversarial example.
    """

    keeps: ClassVar[tuple[str, ...]] = ()
    """The columns that a plan gets back."""
    reports: ClassVar[tuple[str, ...]] = ()
    """The columns that are noted on the image after a hit."""

    def start(self, rows: Rows, rngs: list[np.random.Generator]) -> None:
        """Add the search's own columns."""

    def step(self, rows: Rows, engine: Engine) -> None:
        raise NotImplementedError

    def settle(self, rows: Rows, engine: Engine) -> None:
        """Called when the host looks at the rows, which is the time to verify."""


class Attempt:
    def __init__(self, search: Search, steps: int, **fields: Tensor | float) -> None:
        self.search, self.steps, self.fields = search, steps, fields


Outcome = SimpleNamespace
Plan = Generator[list[Attempt], list[Outcome], None]


@dataclass(eq=False)
class _Job:
    case: Case
    plan: Plan
    saved: dict[int, dict[str, Any]]
    """Rows of unfinished attempts from an interrupted run, by serial number."""
    outcomes: dict[int, dict[str, Any]]
    wave: range = range(0)
    open: int = 0


@dataclass(eq=False)
class _Seat:
    job: _Job
    serial: int
    remaining: int


@dataclass
class _Lane:
    """All live attempts of one search."""

    parts: list[Rows] = field(default_factory=list)
    seats: list[_Seat] = field(default_factory=list)
    waiting: list[tuple[_Seat, Attempt]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.seats) + len(self.waiting)


class Pool:
    def __init__(
        self, engine: Engine, plan: Callable[[Case], Plan], saved: dict[int, dict] | None = None
    ) -> None:
        self._engine, self._plan, self._saved = engine, plan, saved or {}
        self._lanes: dict[Search, _Lane] = {}
        self._jobs: dict[int, _Job] = {}
        self._finished: list[Case] = []
        self._steps_per_look = STEPS_PER_LOOK.get(engine.subject.device.type, 1)

    def run(self, cases: Iterator[Case], crowd: float = torch.inf) -> Iterator[list[Case]]:
        """Yield the images that finished after each step. At most ``crowd`` are live at once."""
        while True:
            batch = self._engine.oracle.batching.size
            while (
                max(map(len, self._lanes.values()), default=0) < batch > len(self._finished)
                and len(self._jobs) < crowd
                and (case := next(cases, None))
            ):
                self._admit(case)
            if self._jobs:
                self._advance(*max(self._lanes.items(), key=lambda item: len(item[1])))
            elif not self._finished:
                return
            finished, self._finished = self._finished, []
            yield finished

    def snapshot(self) -> dict[int, dict]:
        """What a new pool needs to carry on with the live images. Plans are replayed."""
        saved = {
            index: {
                "outcomes": job.outcomes,
                "rows": {},
                "counts": job.case.counts,
            }
            for index, job in self._jobs.items()
        }
        for lane in self._lanes.values():
            if lane.seats:
                lane.parts = [Rows.join(lane.parts)]
            for at, seat in enumerate(lane.seats):
                row = {"columns": vars(lane.parts[0][at : at + 1]), "remaining": seat.remaining}
                saved[seat.job.case.index]["rows"][seat.serial] = row  # type: ignore[index]
        return saved

    def _admit(self, case: Case) -> None:
        saved = self._saved.pop(case.index, {"outcomes": {}, "rows": {}})
        job = self._jobs[case.index] = _Job(
            case, self._plan(case), saved["rows"], saved["outcomes"]
        )
        self._next_wave(job)
        if job.outcomes:
            case.counts = saved["counts"]

    def _next_wave(self, job: _Job) -> None:
        while not job.open:
            outcomes = [Outcome(**job.outcomes[serial]) for serial in job.wave]
            try:
                attempts = job.plan.send(outcomes) if outcomes else next(job.plan)
            except StopIteration:
                self._finished.append(self._jobs.pop(job.case.index).case)
                return
            job.wave = range(job.wave.stop, job.wave.stop + len(attempts))
            for serial, attempt in zip(job.wave, attempts, strict=True):
                if serial not in job.outcomes:
                    self._seat(job, serial, attempt)

    def _seat(self, job: _Job, serial: int, attempt: Attempt) -> None:
        job.open += 1
        lane = self._lanes.setdefault(attempt.search, _Lane())
        if row := job.saved.pop(serial, None):
            lane.parts.append(Rows(**row["columns"]))
            lane.seats.append(_Seat(job, serial, row["remaining"]))
        else:
            lane.waiting.append((_Seat(job, serial, attempt.steps), attempt))

    def _start(self, search: Search, waiting: list[tuple[_Seat, Attempt]]) -> Rows:
        fields = [
            {"clean": seat.job.case.image, "label": seat.job.case.label, "steps": attempt.steps}
            | attempt.fields
            for seat, attempt in waiting
        ]
        rows = Rows()
        for name, first in fields[0].items():
            values: list[Any] = [row[name] for row in fields]
            column = torch.stack(values) if isinstance(first, Tensor) else torch.tensor(values)
            setattr(rows, name, column.to(self._engine.subject.device))
        rows.start_counts()
        rows.step, rows.done, rows.hit = rows.full(0), rows.full(False), rows.full(False)
        keys = [(*seat.job.case.key, seat.serial + 1) for seat, _ in waiting]
        search.start(rows, [np.random.default_rng(key) for key in keys])
        return rows

    def _advance(self, search: Search, lane: _Lane) -> None:
        if lane.waiting:
            lane.parts.append(self._start(search, lane.waiting))
            lane.seats += [seat for seat, _ in lane.waiting]
            lane.waiting = []
        rows, seats = Rows.join(lane.parts), lane.seats
        steps = min(self._steps_per_look, *(seat.remaining for seat in seats))
        for _ in range(steps):
            search.step(rows, self._engine)
            rows.step = rows.step + 1
        search.settle(rows, self._engine)
        self._retire(search, lane, rows, steps)

    def _retire(self, search: Search, lane: _Lane, rows: Rows, steps: int) -> None:
        """Take out the attempts that are over, and move their images on."""
        seats = lane.seats
        status = [vars(rows)[name] for name in ("hit", "done", *COUNTS)]
        hits, done, *counts = torch.stack(status).tolist()
        for at, seat in enumerate(seats):
            seat.remaining -= steps
            case = seat.job.case
            if hits[at] and case.adversarial is None:
                case.adversarial = rows.best[at].clone()
                case.notes |= {name: vars(rows)[name][at].item() for name in search.reports}
        staying, ready = [], []
        for at, seat in enumerate(seats):
            job, case = seat.job, seat.job.case
            if case.adversarial is None and seat.remaining and not done[at]:
                staying.append(at)
                continue
            for name, column in zip(COUNTS, counts, strict=True):
                case.counts[name] += column[at]
            if case.adversarial is None:
                job.outcomes[seat.serial] = {k: _cell(vars(rows)[k][at]) for k in search.keeps}
            job.open -= 1
            if not job.open:
                ready.append(job)
        lane.seats = [seats[at] for at in staying]
        if len(staying) < len(seats):
            rows = rows[torch.tensor(staying, dtype=torch.int64, device=rows.label.device)]
        lane.parts = [rows] if staying else []
        for job in ready:
            if job.case.adversarial is None:
                self._next_wave(job)
            else:
                job.plan.close()
                self._finished.append(self._jobs.pop(job.case.index).case)


def _cell(value: Tensor) -> Any:
    return value.clone() if value.ndim else value.item()
