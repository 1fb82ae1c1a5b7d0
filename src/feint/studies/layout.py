"""An experiment's measurements as a table and figures."""

import itertools
import math
from collections.abc import Iterable
from fractions import Fraction

from feint.report import Figure, Series, Table
from feint.report.views import MEASURES
from feint.studies.recipe import Experiment

Measurements = dict[str, float | None]

_SHARES = {
    "clean_accuracy": "Clean",
    "robust_accuracy": "Robust accuracy",
    "success_rate": "Success",
    "survival": "Still fooled",
}
# Each value's heading, scale and format.
_FORMS = (
    MEASURES
    | {name: (f"{heading} (%)", 100, ".1f") for name, heading in _SHARES.items()}
    | {"backward_passes": ("Gradients per image", 1, ",.0f"), "seconds": ("Seconds", 1, ".1f")}
)


class Layout:
    def __init__(self, experiment: Experiment, measured: list[Measurements]) -> None:
        self._experiment = experiment
        self._at = {
            frozenset(cell.place.items()): values
            for cell, values in zip(experiment.cells, measured, strict=True)
        }

    def table(self) -> Table:
        """A row for each combination of the axes, but for the one spread over the columns."""
        experiment, across = self._experiment, self._experiment.columns
        down = [axis for axis in experiment.axes if axis != across]
        columns = self._places([across] if across else [])
        rows = []
        for place in self._places(down):
            row = [(axis.capitalize(), place[axis]) for axis in down]
            cleans = {self._value(place | column, "clean_accuracy") for column in columns}
            if experiment.job == "evaluate":
                clean = cleans.pop() if len(cleans) == 1 else math.nan
                row.append((_FORMS["clean_accuracy"][0], _text("clean_accuracy", clean)))
            for name, column in itertools.product(experiment.values, columns):
                named = [_FORMS[name][0]] * (not across or len(experiment.values) > 1)
                heading = " ".join([*column.values(), *named])
                row.append((heading, _text(name, self._value(place | column, name))))
            for heading, sides in experiment.gaps.items():
                name = experiment.values[0]
                first, second = (
                    min(self._value(place | {str(across): label}, name) for label in side)
                    for side in sides
                )
                row.append((heading, _text(name, first - second)))
            rows.append(row)
        single = across and len(experiment.values) == 1
        note = f"{_FORMS[experiment.values[0]][0]} for each {across}." if single else ""
        header, cells = [heading for heading, _ in rows[0]], [[c for _, c in row] for row in rows]
        return Table(experiment.name, experiment.title, header, cells, len(down), note)

    def figures(self) -> list[Figure]:
        """For each value, a curve along ``plot`` for each label of the last other axis."""
        experiment, along = self._experiment, self._experiment.plot
        if along is None:
            return []
        others = [axis for axis in experiment.axes if axis != along]
        labels = experiment.axes[along]
        try:
            x: list = [float(Fraction(label.removesuffix("%"))) for label in labels]
        except ValueError:
            x = labels
        figures: list[Figure] = []
        for name, panel in itertools.product(experiment.values, self._places(others[:-1])):
            series = [
                Series(
                    ", ".join(curve.values()),
                    x,
                    [self._value(panel | curve | {along: label}, name) for label in labels],
                )
                for curve in self._places(others[-1:])
            ]
            figures.append(
                Figure(
                    f"{experiment.name}-{len(figures) + 1}",
                    ": ".join([experiment.title, *panel.values()]),
                    along.capitalize(),
                    _FORMS[name][0],
                    series,
                    "bars" if x is labels else "lines",
                )
            )
        return figures

    def _places(self, axes: Iterable[str]) -> list[dict[str, str]]:
        pairs = ([(axis, label) for label in self._experiment.axes[axis]] for axis in axes)
        return [dict(place) for place in itertools.product(*pairs)]

    def _value(self, place: dict[str, str], name: str) -> float:
        value = self._at[frozenset(place.items())][name]
        return math.nan if value is None else value * _FORMS[name][1]


def _text(name: str, value: float) -> str:
    return "–" if math.isnan(value) else f"{value:{_FORMS[name][2]}}"
