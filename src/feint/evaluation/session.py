"""Takes a data set through stages of work, with each image's record kept in the journal."""

import itertools
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from feint.data import ImageSet, Labels
from feint.engine import Case, Engine, Plan, Pool
from feint.evaluation import label_checks
from feint.models import Classifier
from feint.runs import Journal, RunFolder, Team
from feint.runs.journal import Record
from feint.runs.options import RunOptions
from feint.runs.run import FORMAT

_SECONDS_PER_COMMIT = 2.5
# The live state of a GPU's batch can be gigabytes, so it is saved only as often as this allows.
_SHARE_FOR_SAVING, _SECONDS_ALWAYS_SPARED = 0.1, 0.25

Batches = Iterator[tuple[Sequence[int], Tensor]]
Finished = tuple[int, Record, Tensor | None]


@dataclass
class Session:
    model: Classifier
    data: ImageSet
    count: int
    labels: Labels
    engine: Engine
    options: RunOptions
    team: Team
    started: float
    findings: list[str]
    identity: dict[str, Any] = field(default_factory=dict)
    folder: RunFolder | None = None
    journal: Journal = field(default_factory=Journal)

    def classify(self) -> tuple[np.ndarray, np.ndarray]:
        """Each clean image's label and predicted class."""

        def work(batches: Batches) -> Iterator[list[Finished]]:
            for indices, images in batches:
                classes = self.engine.verifier.predict(images).tolist()
                yield [(i, {"class": c}, None) for i, c in zip(indices, classes, strict=True)]

        records = self.stage("clean", range(self.count), work)
        predictions = np.array([records[index]["class"] for index in range(self.count)])
        labels = None if self.labels.true is None else self.labels.true[: self.count]
        if labels is not None and self.labels.order_assumed:
            label_checks.check_order(labels, predictions, self.engine.classes)
        elif labels is not None and self.options.label_offset is None:
            label_checks.check_shift(labels, predictions, self.engine.classes)
        self.findings += label_checks.findings(labels, predictions, self.engine.classes)
        return predictions.clip(0) if labels is None else labels, predictions

    def keys(self, images: Tensor) -> list[tuple[int, int]]:
        """Seeds each image's randomness by its pixels, so it fares the same wherever it stands."""
        pixels = images.cpu().contiguous().numpy()
        return [(int(self.options.seed), zlib.crc32(image.data)) for image in pixels]

    def attack(
        self,
        name: str,
        indices: Sequence[int],
        classes: np.ndarray,
        plan: Callable[[Case], Plan],
        finish: Callable[[list[Case]], Iterator[tuple[Record, Tensor | None]]],
        key: str | None = None,
    ) -> dict[int, Record]:
        """Run a plan on each image. ``finish`` says what to record, and which pixels to keep."""
        key = key or name
        if self.folder:
            self.folder.begin()
        saved = self.journal.live(key, self.engine.subject.device)
        pool = Pool(self.engine, plan, saved)
        salt = zlib.crc32(name.encode())

        def cases(batches: Batches) -> Iterator[Case]:
            for batch, images in batches:
                for index, image, key in zip(batch, images, self.keys(images), strict=True):
                    yield Case(index, image, int(classes[index]), (*key, salt))

        def work(batches: Batches) -> Iterator[list[Finished]]:
            for finished in pool.run(cases(batches), crowd=-(-len(indices) // self.team.size)):
                results = zip(finished, finish(finished) if finished else (), strict=True)
                yield [(c.index, record | c.counts, image) for c, (record, image) in results]

        return self.stage(key, indices, work, pool, name)

    def stage(
        self,
        key: str,
        indices: Sequence[int],
        work: Callable[[Batches], Iterator[list[Finished]]],
        pool: Pool | None = None,
        name: str | None = None,
    ) -> dict[int, Record]:
        """Every image's record for this stage, working out those that the journal lacks."""
        records = self.journal.records(key)
        todo = [index for index in indices if index not in records]
        done = len(records)

        def report() -> None:
            if self.options.progress:
                self.options.progress(name or key, min(done, len(indices)), len(indices))

        report()
        saved = committed = last = time.monotonic()
        for finished in work(self._read(self._share(todo))):
            now = time.monotonic()
            for index, record, image in finished:
                # Images share batches, so the time since the last one finished is the fair share.
                seconds = (now - last) / len(finished)
                self.journal.add(key, index, record | {"seconds": seconds}, image)
            if finished:
                # The other workers are taken to be as far along as this one.
                last, done = now, done + len(finished) * self.team.size
                report()
            if self.folder and now - committed > _SECONDS_PER_COMMIT:
                affordable = max(_SHARE_FOR_SAVING * (now - saved), _SECONDS_ALWAYS_SPARED)
                live = pool.snapshot() if pool and pool.seconds_to_save() < affordable else None
                self.journal.commit(key, live)
                committed = time.monotonic()
                saved = saved if live is None else committed
        if todo:
            self.journal.commit(key, {})
        self.team.wait()
        records = self.journal.records(key)
        self.team.wait()
        return records

    def columns(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """The start of every table of records."""
        return {
            "index": np.arange(self.count),
            "name": [self.data.name(index) for index in range(self.count)],
            "label": labels,
            "prediction": predictions,
            "correct": labels == predictions,
        }

    def summary(self, results: dict[str, Any]) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "kind": self.identity["kind"],
            "model": self.model.card.name,
            "data": self.data.source,
            "images": self.count,
            **results,
            "findings": self.findings,
            **self.identity,
            "labelled": self.labels.true is not None,
            **self.options.provenance(time.monotonic() - self.started, self.engine.description()),
            "class_names": list(self.labels.names),
        }

    def _share(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        """This worker's parts. Each takes the next when it has room, so small parts end evenly."""
        largest = len(indices) // (16 * self.team.size) if self.team.size > 1 else len(indices)
        parts = list(self.data.batches(indices, largest))
        tickets = itertools.takewhile(lambda ticket: ticket < len(parts), self.team.tickets())
        return (parts[ticket] for ticket in tickets)

    def _read(self, parts: Iterator[Sequence[int]]) -> Batches:
        device = self.engine.subject.device
        if device.type == "cpu":  # decoding ahead would only take cores from the model
            yield from ((part, self.data.read(part)) for part in parts)
            return
        with ThreadPoolExecutor(1) as reader:
            reads = ((part, reader.submit(self.data.read, part)) for part in parts)
            for (part, images), _ in itertools.pairwise(itertools.chain(reads, [((), None)])):
                yield part, images.result().to(device)  # type: ignore[union-attr]
