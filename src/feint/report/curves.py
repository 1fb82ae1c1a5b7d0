"""The figures of runs: accuracy over budgets or epochs, and success over distances."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feint.report.figures import Figure, Series
from feint.report.views import MEASURES, minimised, run_name
from feint.runs import Run

_CURVE_POINTS = 200


def figures(runs: Sequence[Run]) -> list[Figure]:
    """Curves on the same axes share a figure."""
    drawers = {"evaluate": _budgets, "minimize": _distances, "train": _epochs}
    merged: dict[str, Figure] = {}
    for run in runs:
        label = run_name(run, runs) if len(runs) > 1 else ""
        for figure in drawers[run.summary["kind"]](run, label):
            earlier = merged[figure.name].series if figure.name in merged else ()
            merged[figure.name] = replace(figure, series=[*earlier, *figure.series])
    return list(merged.values())


def _budgets(run: Run, label: str) -> list[Figure]:
    summary, norm = run.summary, run.summary["settings"]["norm"]
    curve = summary["curve"]
    if len(curve) == 1 and not label:
        return []
    heading, scale, _ = MEASURES[norm]
    shares = [summary["clean_accuracy"], *(point["robust_accuracy"] for point in curve)]
    bounds = [summary["clean_interval"], *(point["robust_interval"] for point in curve)]
    budgets = [0, *(point["eps"] * scale for point in curve)]
    series = Series(label, budgets, _percents(shares), list(map(_percents, bounds)))
    return [Figure(f"budgets-{norm}", "Accuracy at each budget", heading, "Accuracy (%)", [series])]


def _distances(run: Run, label: str) -> list[Figure]:
    measure = minimised(run.summary)
    heading, scale, _ = MEASURES[measure]
    fooled = run.records["success"].to_numpy() & run.records["correct"].to_numpy()
    distances = np.sort(run.records[measure].to_numpy()[fooled]) * scale
    if not len(distances):
        return []
    shown = np.unique(np.linspace(0, len(distances) - 1, _CURVE_POINTS).round().astype(int))
    shares = _percents([0, *(shown + 1) / run.summary["attacked"]])
    series = Series(label, [0, *distances[shown]], shares)
    title = "Images fooled within each distance"
    return [Figure(f"distances-{measure}", title, heading, "Fooled (%)", [series], "steps")]


def _epochs(run: Run, label: str) -> list[Figure]:
    column = run.records.to_pydict()
    accuracies = [
        Series(f"{label} {name}".strip(), column["epoch"], _percents(column[key]))
        for name, key in (("clean", "clean_accuracy"), ("CW-10", "robust_accuracy"))
    ]
    loss = Series(label, column["epoch"], column["loss"])
    return [
        Figure("accuracy", "Accuracy on the held-out images", "Epoch", "Accuracy (%)", accuracies),
        Figure("loss", "Training loss", "Epoch", "Loss", [loss]),
    ]


def _percents(shares: Sequence[float]) -> list[float]:
    return [100 * share for share in shares]
