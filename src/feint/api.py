"""The library's entry points."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from feint.attacks import minimal
from feint.attacks.bounded import BoundedAttack
from feint.errors import FeintError, unknown
from feint.evaluation import distance as distance_job
from feint.evaluation import robustness
from feint.evaluation.opening import Options
from feint.evaluation.results import Evaluation, Minimization
from feint.models import load_model
from feint.progress import showing
from feint.runs import Run, load_run
from feint.runs.options import RunOptions
from feint.runs.run import REPORT, SUMMARY
from feint.training import defenses, job
from feint.training.recipe import Recipe

Location = str | PathLike[str]
Attack = str | BoundedAttack | Callable
Kind = TypeVar("Kind", bound=RunOptions)


def evaluate(
    model: nn.Module | Location,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | Sequence[float | str] = 8 / 255,
    norm: str = "linf",
    attacks: Attack | Sequence[Attack] | None = None,
    **options: Any,
) -> Evaluation:
    """Measure robust accuracy: the share of images that stay right under every attack.

    Args:
        model: Any module that takes pixels in [0, 1], or anything that ``load_model`` takes.
        images: Floats in [0, 1] or uint8 of shape (N, C, H, W), a ``Dataset`` or ``DataLoader``,
            or the name or path of a data set.
        labels: Class indices. Without any, the model's own predictions stand in.
        eps: The budget on pixels in [0, 1]. Several give a curve.
        norm: ``linf`` or ``l2``.
        attacks: Names such as ``"fb-pgd:steps=100"``, settings from ``feint.attacks``, or your own
            ``attack(model, images, labels)``. Each runs on the survivors of those before it.
            The default is ``auto``.
        **options: ``seed``, ``limit``, ``split``, ``device``, ``precision``, ``out``, ``progress``,
            ``arch``, ``mean``, ``std``, ``size``, ``classes``, ``label_offset``, ``bpda``,
            ``distributed``.

    Raises:
        FeintError: If an input cannot be used. The message says why.
    """
    with showing(options.pop("progress", None)) as progress:
        chosen = _options(Options, options, progress)
        result = robustness.evaluate(model, images, labels, eps, norm, attacks, chosen)
    _add_report(result.path, chosen)
    return result


def minimize(
    model: nn.Module | Location,
    images: Any,
    labels: Any = None,
    *,
    attack: str | minimal.MinimalAttack = "auto",
    distance: str | None = None,
    steps: int | None = None,
    targeted: bool = False,
    targets: Any = None,
    confidence: float = 0.0,
    mask: Any = None,
    survival: bool = False,
    transfer: Sequence[nn.Module | Location] = (),
    **options: Any,
) -> Minimization:
    """Find, for each image, the closest 8-bit image that fools the model.

    ``model``, ``images``, ``labels`` and ``options`` are as for ``evaluate``.

    Args:
        attack: A name such as ``"aho-lambda:ratio=0.5"``, or settings from ``feint.attacks``.
        distance: ``ciede2000``, ``l2`` or ``linf``. By default the attack's own, and for ``auto``
            ``ciede2000``.
        steps: By default 100, or 1,000 a round for the two C&W attacks.
        targeted: Reach the data's target classes or, where it has none, seeded random ones.
        targets: The class to reach, for all images or for each. Implies ``targeted``.
        confidence: The lead in the logits, κ, that counts as success.
        mask: True where the image may change: (H, W), (C, H, W) or (N, C, H, W), or an image file.
        survival: Also count how many results outlast JPEG and bit-depth reduction.
        transfer: Also count how many fool each of these models.
    """
    others = [load_model(other) for other in transfer]
    request = distance_job.Request(
        minimal.resolve(attack, steps),
        distance,
        targeted,
        targets,
        confidence,
        mask,
        survival,
        others,
    )
    with showing(options.pop("progress", None)) as progress:
        chosen = _options(Options, options, progress)
        result = distance_job.minimize(model, images, labels, request, chosen)
    _add_report(result.path, chosen)
    return result


def train(
    defense: str | defenses.Defense,
    arch: str | nn.Module,
    data: Any,
    labels: Any = None,
    **options: Any,
) -> Run:
    """Train a defended model. The returned run's ``path`` is a model for the other functions.

    Args:
        defense: A name such as ``"trades:beta=3"``, or settings from ``feint.defenses``.
        arch: ``wrn-D-K``, ``resnet18``, ``mobilenetv2``, ``densenet121``, ``timm/NAME``,
            ``file.py:function``, or a module, which is copied and left as it is.
        data: As ``images`` for ``evaluate``; where it has splits, ``train`` is read.
        **options: The recipe (``epochs``, ``eps``, ``lr``, ``batch_size``, ``momentum``,
            ``weight_decay``, ``drops``, ``crop``, ``flip``, ``holdout``) and the options of
            ``evaluate``. Without ``out``, the folder is made under ``runs``.
    """
    named = options.keys() & {setting.name for setting in fields(Recipe)}
    recipe = Recipe(**{name: options.pop(name) for name in named})
    with showing(options.pop("progress", None)) as progress:
        chosen = _options(job.TrainingOptions, options, progress)
        run = job.train(defenses.resolve(defense), arch, data, labels, recipe, chosen)
    _add_report(run.path, chosen)
    return run


def write_report(runs: Location | Iterable[Location], out: Location | None = None) -> Path:
    """Write one page for one or several run folders, with their tables and figures beside it.

    ``out`` is a folder, by default the run's own or ``runs/report``, or an ``.html`` file for the
    page alone. Returns the page's path.
    """
    from feint.report import page_for

    loaded = [load_run(run) for run in ([runs] if isinstance(runs, str | PathLike) else runs)]
    if not loaded:
        raise FeintError("Name at least one run folder.")
    own = loaded[0].path if len(loaded) == 1 else None
    place = Path(out or own or "runs/report")
    if place.suffix == ".html":
        return page_for(loaded).write(place)
    if (place / SUMMARY).exists() and not (own and place.samefile(own)):
        raise FeintError(f"{place} holds another run and its report; choose another --out.")
    page = page_for(loaded)
    page.export(place)
    return page.write(place / REPORT)


def _options(kind: type[Kind], given: dict[str, Any], progress: Any) -> Kind:
    known = [option.name for option in fields(kind)]
    for name in given.keys() - known:
        raise unknown("option", name, known)
    return kind(**given, progress=progress)


def _add_report(folder: Path | None, options: RunOptions) -> None:
    if folder and options.team.leads and not (folder / REPORT).exists():
        write_report(folder, folder / REPORT)
