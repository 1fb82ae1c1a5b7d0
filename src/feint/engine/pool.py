"""Runs the plans of many images at once.

An image leaves at its first verified hit, and the next image takes its place.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from feint.engine.assembly import Engine
from feint.engine.attempts import Attempt, Case, Outcome, Plan, Search
from feint.engine.lane import Lane

_OUTCOMES_PER_SECOND, _BYTES_PER_SECOND = 1e4, 5e8


@dataclass(eq=False)
class _Job:
    case: Case
    plan: Plan
    saved: dict[int, dict[str, Any]]
    """Rows of unfinished attempts from an interrupted run, by serial number."""
    outcomes: dict[int, dict[str, Any]]
    wave: range = range(0)
    open: int = 0


class Pool:
    def __init__(
        self, engine: Engine, plan: Callable[[Case], Plan], saved: dict[int, dict] | None = None
    ) -> None:
        self._engine, self._plan, self._saved = engine, plan, saved or {}
        self._recorder = engine.recorder()
        self._lanes: dict[Search, Lane] = {}
        self._jobs: dict[int, _Job] = {}
        self._finished: list[Case] = []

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
                self._advance(max(self._lanes.values(), key=len))
            elif not self._finished:
                return
            finished, self._finished = self._finished, []
            yield finished

    def snapshot(self) -> dict[int, dict]:
        """What a new pool needs to carry on with the live images. Plans are replayed."""
        saved: dict[int, dict] = {
            index: {"outcomes": job.outcomes, "rows": {}, "counts": job.case.counts}
            for index, job in self._jobs.items()
        }
        for lane in self._lanes.values():
            for seat, row in lane.snapshot():
                saved[seat.case.index]["rows"][seat.serial] = row
        return saved

    def seconds_to_save(self) -> float:
        """Roughly what writing a snapshot would take."""
        outcomes = sum(len(job.outcomes) for job in self._jobs.values())
        nbytes = sum(lane.nbytes for lane in self._lanes.values())
        return outcomes / _OUTCOMES_PER_SECOND + nbytes / _BYTES_PER_SECOND

    def _admit(self, case: Case) -> None:
        saved = self._saved.pop(case.index, {"outcomes": {}, "rows": {}})
        job = _Job(case, self._plan(case), saved["rows"], saved["outcomes"])
        self._jobs[case.index] = job
        self._next_wave(job)
        if job.outcomes:
            case.counts = saved["counts"]

    def _advance(self, lane: Lane) -> None:
        for seat, outcome in lane.advance():
            job = self._jobs[seat.case.index]
            job.outcomes[seat.serial], job.open = outcome, job.open - 1
            if job.case.adversarial is None:
                self._next_wave(job)
            elif not job.open:
                self._finish(job)

    def _next_wave(self, job: _Job) -> None:
        while not job.open:
            outcomes = [Outcome(**job.outcomes[serial]) for serial in job.wave]
            try:
                attempts = job.plan.send(outcomes) if outcomes else next(job.plan)
            except StopIteration:
                self._finish(job)
                return
            job.wave = range(job.wave.stop, job.wave.stop + len(attempts))
            for serial, attempt in zip(job.wave, attempts, strict=True):
                if serial not in job.outcomes:
                    self._seat(job, serial, attempt)

    def _seat(self, job: _Job, serial: int, attempt: Attempt) -> None:
        job.open += 1
        if (lane := self._lanes.get(attempt.search)) is None:
            lane = self._lanes[attempt.search] = Lane(attempt.search, self._engine, self._recorder)
        if row := job.saved.pop(serial, None):
            lane.restore(job.case, serial, row)
        else:
            lane.add(job.case, serial, attempt)

    def _finish(self, job: _Job) -> None:
        job.plan.close()
        self._finished.append(self._jobs.pop(job.case.index).case)
