"""Loads the model and the data, starts the engine, and claims the run folder."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feint.attacks.bounded.guides import Guides
from feint.data import ImageSet, Reading, open_data, resolve_labels
from feint.engine import start_engine
from feint.engine.precision import short_formats
from feint.engine.subject import borrow, choose_device
from feint.evaluation.session import Session
from feint.geometry.batch import LEVELS
from feint.geometry.threat import Threat
from feint.models import fingerprint, load_model
from feint.runs import Journal, RunFolder
from feint.runs.options import RunOptions


@dataclass(frozen=True)
class Options(RunOptions):
    arch: str | nn.Module | None = None
    """The network that a bare checkpoint belongs to."""
    bpda: str | None = None
    """A layer to treat as the identity in the backward pass."""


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
    tightest: Threat | None = None,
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
        finest = tightest.per_value(values) if tightest else 1 / LEVELS
        formats = short_formats(device, finest) if options.precision == "auto" else []
        engine = start_engine(subject, probe, formats, options.bpda, count * passes_per_image)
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
    options, labels, subject = session.options, session.labels, session.engine.subject
    reach = Guides.reach(session.count, len(session.data))
    digest = hashlib.sha256(session.data.fingerprint(reach).encode())
    for column in (labels.true, labels.targets):
        digest.update(b"" if column is None else column[:reach].tobytes())
    session.identity |= {"model_hash": fingerprint(session.model), "data_hash": digest.hexdigest()}
    folder = options.folder(session.model.card.name, session.identity)
    # Weights do not show a changed forward pass; answers on a faint ramp do.
    ramp = torch.linspace(-0.01, 0.01, probe[0].numel()).view(probe[:1].shape)
    scores = subject((probe[:1] + ramp).clamp(0, 1).to(subject.device))
    answers = [] if session.engine.random else scores[0, :16].nan_to_num(0, 0, 0).tolist()
    session.identity["model_response"] = folder.identity["model_response"] = answers
    return folder
