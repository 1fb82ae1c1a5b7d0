"""One model and one data set, opened for attack: the part that both jobs share."""

import hashlib
import itertools
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.attacks.bounded.guides import Guides
from feint.data import ImageSet, Labels, Reading, open_data, resolve_labels
from feint.engine import Case, Engine, Plan, Pool, start_engine
from feint.engine.subject import borrow, choose_device
from feint.evaluation import label_checks
from feint.models import Classifier, fingerprint, load_model
from feint.runs import Journal, RunFolder, Team
from feint.runs.folder import versions
from feint.runs.journal import Record
from feint.runs.options import RunOptions
from feint.runs.run import FORMAT

_SECONDS_PER_COMMIT = 2.5

Batches = Iterator[tuple[Sequence[int], Tensor]]
Finished = tuple[int, Record, Tensor | None]


@dataclass(frozen=True)
class Options(RunOptions):
    arch: str | nn.Module | None = None
    """The network that a bare checkpoint belongs to."""
    bpda: str | None = None
    """A layer to treat as the identity in the backward pass."""


@dataclass
class Session:
    model: Classifier
    data: ImageSet
    count: int
    labels: Labels
    engine: Engine
    options: Options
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

    def key(self, image: Tensor) -> tuple[int, int]:
        """Seeds an image's randomness by its pixels, so it fares the same wherever it stands."""
        return int(self.options.seed), zlib.crc32(image.contiguous().numpy().data)

    def attack(
        self,
        name: str,
        indices: Sequence[int],
        classes: np.ndarray,
        plan: Callable[[Case], Plan],
        finish: Callable[[Case], tuple[Record, Tensor | None]],
        key: str | None = None,
    ) -> dict[int, Record]:
        """Run a plan on each image. ``finish`` says what to record, and which pixels to keep."""
        key = key or name
        saved = self.journal.live(key, self.engine.subject.device)
        pool = Pool(self.engine, plan, saved)
        salt = zlib.crc32(name.encode())

        def cases(batches: Batches) -> Iterator[Case]:
            for batch, images in batches:
                for index, image, pixels in zip(batch, images, images.cpu(), strict=True):
                    yield Case(index, image, int(classes[index]), (*self.key(pixels), salt))

        def work(batches: Batches) -> Iterator[list[Finished]]:
            for finished in pool.run(cases(batches), crowd=-(-len(indices) // self.team.size)):
                results = [(case, *finish(case)) for case in finished]
                yield [(case.index, record | case.counts, image) for case, record, image in results]

        return self.stage(key, indices, work, pool.snapshot, name)

    def stage(
        self,
        key: str,
        indices: Sequence[int],
        work: Callable[[Batches], Iterator[list[Finished]]],
        snapshot: Callable[[], dict[int, dict]] = dict,
        name: str | None = None,
    ) -> dict[int, Record]:
        """Every image's record for this stage, working out those that the journal lacks."""
        records = self.journal.records(key)
        todo = [index for index in indices if index not in records]
        done = 0
        report = self.options.progress or (lambda *_: None)
        report(name or key, len(records), len(indices))
        committed = last = time.monotonic()
        for finished in work(self._read(self._share(todo))):
            now = time.monotonic()
            for index, record, image in finished:
                # Images share batches, so the time since the last one finished is the fair share.
                self.journal.add(
                    key, index, record | {"seconds": (now - last) / len(finished)}, image
                )
            if finished:
                last, done = now, done + len(finished)
                report(
                    name or key, len(records) + min(done * self.team.size, len(todo)), len(indices)
                )
            if self.folder and now - committed > _SECONDS_PER_COMMIT:
                self.journal.commit(key, snapshot())
                committed = time.monotonic()
        if todo:
            self.journal.commit(key, {})
        self.team.wait()
        records = self.journal.records(key)
        self.team.wait()
        report(name or key, len(indices), len(indices))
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
            "seed": int(self.options.seed),
            "labelled": self.labels.true is not None,
            "seconds": round(time.monotonic() - self.started, 3),
            "search": self.engine.description() | {"workers": self.team.size},
            "command": self.options.command,
            "versions": versions(),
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


@contextmanager
def open_session(
    kind: str,
    model: str | nn.Module,
    images: Any,
    labels: Any,
    options: Options,
    settings: dict[str, Any],
    passes_per_image: float,
    adjust: Callable[[ImageSet], ImageSet] = lambda data: data,
) -> Iterator[Session]:
    started = time.monotonic()
    team = options.team
    device = choose_device(options.device, model if isinstance(model, nn.Module) else None)
    classifier = load_model(model, options.arch, options.normalization, options.image_size)
    if not isinstance(model, nn.Module):
        classifier.to(device)
    card = classifier.card
    reading = Reading(classifier.channels, card.size, card.resize, *options.normalization or ())
    needed = options.limit and Guides.reach(options.limit, 2**63)
    data = adjust(open_data(images, labels, options.split, reading, needed))
    count = min(len(data), options.limit or len(data))
    values = data.shape.numel()
    probe = data.read(range(min(count, 4 if values < 2**15 else 2 if values < 2**20 else 1)))

    with ExitStack() as stack:
        subject = stack.enter_context(borrow(classifier, device, options.seed))
        work = count * passes_per_image
        engine = start_engine(subject, probe, options.precision, options.bpda, work)
        names = options.class_names or card.class_names
        resolved = resolve_labels(data, engine.classes, names, options.label_offset or 0)
        session = Session(
            classifier, data, count, resolved, engine, options, team, started, list(engine.findings)
        )
        session.identity = {
            "kind": kind,
            "settings": settings | options.recorded() | {"bpda": options.bpda, "images": count},
        }
        if options.out is not None or options.runs is not None:
            session.folder = stack.enter_context(_folder(session, probe).claimed())
            if not session.folder.finished:
                session.journal = Journal(session.folder.progress, team.rank)
                stack.callback(session.journal.close)
            team.wait()
        yield session


def _folder(session: Session, probe: Tensor) -> RunFolder:
    options, labels = session.options, session.labels
    reach = Guides.reach(session.count, len(session.data))
    digest = hashlib.sha256(session.data.fingerprint(reach).encode())
    for column in (labels.true, labels.targets):
        digest.update(b"" if column is None else column[:reach].tobytes())
    session.identity |= {"model_hash": fingerprint(session.model), "data_hash": digest.hexdigest()}
    folder = options.folder(session.model.card.name, session.identity)
    # Weights do not show a changed forward pass; answers on a faint ramp do.
    ramp = torch.linspace(-0.01, 0.01, probe[0].numel()).view(probe[:1].shape)
    scores = session.engine.subject(
        (probe[:1] + ramp).clamp(0, 1).to(session.engine.subject.device)
    )
    answers = (
        scores[0, :16].nan_to_num(0, 0, 0).tolist() if session.engine.oracle.draws == 1 else []
    )
    session.identity["model_response"] = folder.identity["model_response"] = answers
    return folder
