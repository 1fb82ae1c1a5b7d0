"""Reads a recipe, checks all of it, and expands each experiment into its cells."""

import itertools
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import torch

from feint.attacks import minimal
from feint.errors import FeintError, unknown
from feint.evaluation.distance import Request
from feint.evaluation.opening import Options
from feint.evaluation.robustness import parse_attacks, parse_threats
from feint.models import architectures
from feint.models.loading import names_code
from feint.report.views import MEASURES
from feint.training import defenses
from feint.training.recipe import Recipe as TrainingRecipe

SHIPPED = ("fb-pgd", "aho-lambda")
INPUT_KEYS = ("split", "limit", "seed", "mean", "std", "size", "classes", "label_offset", "bpda")
JOB_KEYS = {
    "evaluate": ("attack", "eps", "norm"),
    "minimize": ("attack", "distance", "steps", "targeted", "confidence"),
}
FOLLOW_UPS = ("jpeg", "bits", "transfer")
# The keys of the model to train, and the options of ``train`` that they stand for.
TRAINING_KEYS = {"train_limit": "limit", "train_eps": "eps"} | {
    setting.name: setting.name for setting in fields(TrainingRecipe) if setting.name != "eps"
}
METRICS = {
    "evaluate": ("robust_accuracy", "backward_passes", "seconds"),
    "minimize": ("success_rate", *MEASURES, "survival", "backward_passes", "seconds"),
}
_MODEL_KEYS = ("model", "arch", "data", "defense", "checkpoint")
_LAYOUT_KEYS = ("name", "title", "job", "columns", "plot", "values", "gaps", "sweep")


@dataclass(frozen=True)
class Cell:
    place: dict[str, str]
    """Its label on each axis."""
    settings: dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    name: str
    title: str
    job: str
    axes: dict[str, list[str]]
    cells: list[Cell]
    values: list[str]
    columns: str | None
    plot: str | None
    gaps: dict[str, list[list[str]]]


@dataclass(frozen=True)
class Recipe:
    name: str
    title: str
    scale: str
    experiments: list[Experiment]


def read_recipe(
    source: str, scale: str | None, overrides: Mapping[str, Any], only: Sequence[str]
) -> Recipe:
    shipped = source in SHIPPED and not Path(source).is_file()
    file = files("feint.studies") / f"{source}.toml" if shipped else Path(source)
    if not file.is_file():
        raise FeintError(f"There is no recipe {source}; give a TOML file, {' or '.join(SHIPPED)}.")
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise FeintError(f"{source} is not valid TOML: {error}.") from None
    _refuse_unknown(content, ("title", "scale", "defaults", "experiment"), "key")
    scales = _section(content, "scale", dict) or {"": {}}
    scale = next(iter(scales)) if scale is None else scale
    if scale not in scales:
        raise unknown("scale", scale, filter(None, scales))
    _refuse_unknown(overrides, _section(scales, scale, dict), "variable")
    variables = scales[scale] | {name: _typed(value) for name, value in overrides.items()}
    defaults = _section(content, "defaults", dict) | _section(variables, "defaults", dict)

    experiments: dict[str, Experiment] = {}
    for number, entry in enumerate(_section(content, "experiment", list), 1):
        entry = {"name": f"experiment-{number}"} | defaults | entry
        name = str(entry["name"])
        if not re.fullmatch(r"\w[\w.-]*", name) or name in experiments:
            raise FeintError(f"The experiment {name!r} needs a name of its own that suits a file.")
        try:
            experiments[name] = _experiment(entry, variables)
        except FeintError as error:
            raise FeintError(f"In the experiment {name}: {error}") from None
    if not experiments:
        raise FeintError(f"{source} has no [[experiment]].")
    _refuse_unknown(dict.fromkeys(only), experiments, "experiment")
    chosen = [experiments[name] for name in only or experiments]
    return Recipe(Path(source).stem, str(content.get("title", Path(source).stem)), scale, chosen)


def _experiment(entry: dict[str, Any], variables: dict[str, Any]) -> Experiment:
    job = entry.get("job", "evaluate")
    if job not in tuple(JOB_KEYS):
        raise unknown("job", job, JOB_KEYS)
    known = (*_MODEL_KEYS, *JOB_KEYS[job], *INPUT_KEYS, *TRAINING_KEYS)
    known += FOLLOW_UPS if job == "minimize" else ()
    _refuse_unknown(entry, known + _LAYOUT_KEYS, "key")
    sweep = _section(entry, "sweep", dict)
    grid = {key: value for key, value in entry.items() if key in known} | sweep
    # A whole value may be a variable that holds a list, so this comes before the axes are found.
    grid = {key: _filled(value, variables, sweep) for key, value in grid.items()}
    axes = {
        key: value if isinstance(value, dict) else {str(item): item for item in value}
        for key, value in grid.items()
        if isinstance(value, dict | list)
    }
    cells = []
    for labels in itertools.product(*axes.values()):
        place = dict(zip(axes, labels, strict=True))
        chosen = grid | {key: axes[key][label] for key, label in place.items()}
        swept = {key: chosen.pop(key) for key in sweep}
        settings = {key: _filled(value, swept, {}) for key, value in chosen.items()}
        cells.append(Cell(place, _checked(job, settings)))
    if not cells:
        raise FeintError("An empty list leaves nothing to run.")

    values = entry.get(
        "values", ["robust_accuracy"] if job == "evaluate" else ["success_rate", "c2"]
    )
    values = [values] if isinstance(values, str) else values
    _refuse_unknown(dict.fromkeys(values), METRICS[job], "value")
    if "survival" in values and sum(key in grid for key in FOLLOW_UPS) != 1:
        raise FeintError(f"The value survival needs exactly one of {', '.join(FOLLOW_UPS)}.")
    columns, plot, gaps = entry.get("columns"), entry.get("plot"), _section(entry, "gaps", dict)
    _refuse_unknown(dict.fromkeys(filter(None, (columns, plot))), axes, "list of settings called")
    for sides in gaps.values():
        if columns is None or len(sides) != 2 or not all(isinstance(s, list) and s for s in sides):
            raise FeintError("A gap is two lists of column labels.")
        _refuse_unknown(dict.fromkeys(sides[0] + sides[1]), axes[columns], "column")
    title, labelled = str(entry.get("title", entry["name"])), {k: list(v) for k, v in axes.items()}
    return Experiment(entry["name"], title, job, labelled, cells, values, columns, plot, gaps)


def _checked(job: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Parse everything that can be parsed, so that a typo does not surface hours into the study."""
    if "data" not in settings or ("model" in settings) == ("defense" in settings):
        raise FeintError("It needs data, and either a model or a defense to train.")
    if "defense" in settings:
        defenses.resolve(settings["defense"])
        if "arch" not in settings or settings.get("checkpoint", "best") not in ("best", "last"):
            raise FeintError("A defense needs an arch, and its checkpoint is best or last.")
        _check_architecture(settings["arch"])
        training = training_options(settings)
        training.pop("limit", None)
        TrainingRecipe(**training)
    Options(**{key: settings[key] for key in INPUT_KEYS if key in settings})
    if job == "evaluate":
        parse_attacks(settings.get("attack"))
        parse_threats(settings.get("eps", 0), settings.get("norm", "linf"))
    else:
        attack = minimal.resolve(settings.get("attack", "auto"), settings.get("steps"))
        Request(attack, settings.get("distance"), confidence=settings.get("confidence", 0)).task()
    return settings


@cache
def _check_architecture(name: str) -> None:
    if not names_code(name):
        with torch.device("meta"):
            architectures.build(name, 10)


def training_options(settings: dict[str, Any]) -> dict[str, Any]:
    return {option: settings[key] for key, option in TRAINING_KEYS.items() if key in settings}


def _filled(value: Any, variables: Mapping[str, Any], later: Mapping[str, Any]) -> Any:
    """Replace each ``$name``, but for the names in ``later``."""
    if isinstance(value, dict):
        return {label: _filled(item, variables, later) for label, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables, later) for item in value]
    if not isinstance(value, str):
        return value
    template = Template(value)
    _refuse_unknown(dict.fromkeys(template.get_identifiers()), [*variables, *later], "variable")
    current = {name: item for name, item in variables.items() if name not in later}
    whole = value.removeprefix("$")
    return (
        current[whole] if value != whole and whole in current else template.safe_substitute(current)
    )


def _typed(value: Any) -> Any:
    """Text from the command line, read as TOML if it is any."""
    try:
        return tomllib.loads(f"value = {value}")["value"] if isinstance(value, str) else value
    except tomllib.TOMLDecodeError:
        return value


def _section(content: dict[str, Any], key: str, kind: type) -> Any:
    if not isinstance(section := content.get(key, kind()), kind):
        form = f"[[{key}]]" if kind is list else f"a table such as [{key}]"
        raise FeintError(f"Write {key} as {form}.")
    return section


def _refuse_unknown(given: Mapping[str, Any], known: Any, kind: str) -> None:
    for key in given:
        if key not in known:
            raise unknown(kind, key, known)
