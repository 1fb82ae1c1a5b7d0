"""What there is to say about each kind of run: its verdict and its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feint.geometry.batch import LEVELS
from feint.geometry.threat import Threat
from feint.report.gallery import class_name
from feint.report.tables import Table, interval, percent
from feint.runs import Run
from feint.runs.statistics import wilson_interval

# Each measure's heading, scale and format.
MEASURES = {
    "c2": ("C2", 1, ".1f"),
    "l2": ("L2", 1, ".3f"),
    "linf": ("L∞ (levels)", LEVELS, ".2f"),
    "l0": ("Pixels changed", 1, ",.0f"),
    "ssim": ("SSIM", 1, ".4f"),
    "psnr": ("PSNR (dB)", 1, ".1f"),
}


@dataclass(frozen=True)
class Verdict:
    """One headline figure."""

    label: str
    value: str
    detail: str


def measured(name: str, value: float | None) -> str:
    _, scale, format = MEASURES[name]
    return "–" if value is None else f"{value * scale:{format}}"


def verdicts(summary: dict[str, Any]) -> list[Verdict]:
    if summary["kind"] == "train":
        held_out = f"on {summary['settings']['holdout']} held-out training images"
        best = f"best epoch, {summary['best_epoch']} of {summary['settings']['epochs']}"
        return [
            Verdict(
                "Accuracy under CW-10",
                percent(summary["robust_accuracy"]),
                f"{summary['threat']}; {best}",
            ),
            Verdict("Clean accuracy", percent(summary["clean_accuracy"]), held_out),
        ]
    images = summary["images"]
    clean = Verdict(
        "Clean accuracy",
        percent(summary["clean_accuracy"]),
        _out_of(round(summary["clean_accuracy"] * images), images)
        if summary["labelled"]
        else "no labels: the model's own predictions stand in",
    )
    if summary["kind"] == "evaluate":
        detail = _out_of(summary["robust"], images)
        label = f"Robust accuracy at {summary['threat']}"
        return [Verdict(label, percent(summary["robust_accuracy"]), detail), clean]
    measure, settings = minimised(summary), summary["settings"]
    goal = "targeted" if settings["targeted"] else "untargeted"
    goal += f", confidence {settings['confidence']:g}" if settings["confidence"] else ""
    detail = _out_of(summary["successes"], summary["attacked"])
    if summary["wrong_to_begin_with"]:
        detail += f"; {summary['wrong_to_begin_with']} more were wrong to begin with"
    return [
        Verdict(
            f"Mean {MEASURES[measure][0]} of the successes",
            measured(measure, summary["means"][measure]),
            f"{summary['attack']}, {goal}, 8-bit images",
        ),
        Verdict("Success rate", percent(summary["success_rate"]), detail),
        clean,
    ]


def assurance(summary: dict[str, Any]) -> str:
    if summary["kind"] == "train":
        return "These figures only chose the best epoch. For one to publish, run feint evaluate."
    checked = "Feint's checks found no reason for distrust, and the model confirmed every example."
    attacks = {attack["name"] for attack in summary["settings"].get("attacks", ())}
    if attacks and not attacks & {"auto", "autoattack"}:
        return f"{checked} Single attacks overrate some models: publish the default's figure."
    return f"{checked} A stronger attack could still find more."


def main_tables(summary: dict[str, Any]) -> list[Table]:
    """Short enough for a terminal."""
    if summary["kind"] == "evaluate":
        tables = [_attacks(summary)] if summary["attacks"] else []
        return [*tables, _budgets(summary)] if len(summary["curve"]) > 1 else tables
    if summary["kind"] == "minimize":
        rows = [
            [title, *(measured(name, summary[key][name]) for name in MEASURES)]
            for title, key in (("Mean", "means"), ("Median", "medians"))
        ]
        passes = [summary[f"{way}_passes"] / summary["images"] for way in ("forward", "backward")]
        note = f"Per image: {passes[0]:.0f} forward and {passes[1]:.0f} backward passes."
        header = ["", *(heading for heading, _, _ in MEASURES.values())]
        distances = Table("distances", "Distances of the successes", header, rows, note=note)
        return [distances, _follow_ups(summary)] if summary["follow_ups"] else [distances]
    return []


def detail_table(run: Run) -> Table:
    """Results for each class or, for training, each epoch."""
    if run.summary["kind"] == "train":
        rows = [epoch_row(epoch) for epoch in run.records.to_pylist()]
        return Table("epochs", "Epochs", EPOCH_HEADER, rows, labels=0)
    labels, correct = (run.records[name].to_numpy() for name in ("label", "correct"))
    if run.summary["kind"] == "evaluate":
        heading, counted, among = "Robust", run.records["robust"].to_numpy(), np.ones_like(correct)
    else:
        heading, counted, among = "Fooled", run.records["success"].to_numpy() & correct, correct
    rows = []
    for label in np.unique(labels):
        own = labels == label
        hits, total = int(counted[own].sum()), int(among[own].sum())
        shares = percent(correct[own].mean()), percent(hits / total if total else None)
        bounds = interval(wilson_interval(hits, total))
        rows.append([class_name(run.summary, label), str(own.sum()), *shares, bounds])
    return Table("classes", "By class", ["Class", "Images", "Clean", heading, "95% interval"], rows)


EPOCH_HEADER = ["Epoch", "Rate", "Loss", "Clean", "CW-10", "Seconds"]


def epoch_row(epoch: dict[str, float]) -> list[str]:
    shares = percent(epoch["clean_accuracy"]), percent(epoch["robust_accuracy"])
    rest = f"{epoch['lr']:.3g}", f"{epoch['loss']:.3f}", *shares, f"{epoch['seconds']:.1f}"
    return [str(epoch["epoch"]), *rest]


def comparisons(runs: Sequence[Run]) -> list[Table]:
    """One table for each kind of run, with a row for each run."""
    tables = []
    for kind in dict.fromkeys(run.summary["kind"] for run in runs):
        alike = [run for run in runs if run.summary["kind"] == kind]
        rows = [
            {"Run": run_name(run, runs), "Model": run.summary["model"]}
            | _compared(run.summary)
            | {
                "Seconds": f"{run.summary['seconds']:.1f}",
                "Findings": str(len(run.summary["findings"])),
            }
            for run in alike
        ]
        different = len({(r.summary["data_hash"], r.summary["images"]) for r in alike}) > 1
        note = "These runs did not all see the same images." if different else ""
        cells = [list(row.values()) for row in rows]
        tables.append(Table(kind, f"Runs of {kind}", list(rows[0]), cells, labels=3, note=note))
    return tables


def run_name(run: Run, among: Sequence[Run]) -> str:
    names = [other.path.resolve().name for other in among]
    name = run.path.resolve().name
    return name if names.count(name) == 1 else str(Path(*run.path.resolve().parts[-2:]))


def _compared(summary: dict[str, Any]) -> dict[str, str]:
    if summary["kind"] == "minimize":
        return {
            "Attack": summary["attack"],
            "Images": str(summary["attacked"]),
            "Success": percent(summary["success_rate"]),
            **{MEASURES[name][0]: measured(name, summary["means"][name]) for name in MEASURES},
        }
    cells = {
        "Threat": summary["threat"],
        "Images": str(summary["images"]),
        "Clean": percent(summary["clean_accuracy"]),
        "Robust": percent(summary["robust_accuracy"]),
    }
    if summary["kind"] == "evaluate":
        names = dict.fromkeys(row["attack"].split("/")[0] for row in summary["attacks"])
        cells |= {"95% interval": interval(summary["robust_interval"]), "Attacks": " ".join(names)}
    return cells


def _attacks(summary: dict[str, Any]) -> Table:
    several, norm = len(summary["curve"]) > 1, summary["settings"]["norm"]
    header = ["Attack", *["Budget"] * several, "Tried", "Broke", "Left", "95% interval"]
    header += ["Forward", "Backward", "Seconds"]
    rows = [
        [
            row["attack"],
            *[Threat(norm, row["eps"]).budget] * several,
            *(str(row[key]) for key in ("attacked", "broken")),
            percent(row["robust_accuracy"]),
            interval(row["robust_interval"]),
            *(
                f"{row[key] / row['attacked']:,.1f}"
                for key in ("forward_passes", "backward_passes")
            ),
            f"{row['seconds']:.1f}",
        ]
        for row in summary["attacks"]
    ]
    note = "Each attack ran on the survivors of those above it. Passes are per image tried."
    return Table("attacks", "What each attack broke and cost", header, rows, note=note)


def _follow_ups(summary: dict[str, Any]) -> Table:
    rows = [
        [
            test["test"],
            f"{test['fooled']} of {test['total']}",
            percent(test["fooled"] / test["total"] if test["total"] else None),
            interval(wilson_interval(test["fooled"], test["total"])),
        ]
        for test in summary["follow_ups"]
    ]
    header = ["Test", "Still fooled", "Share", "95% interval"]
    return Table("follow-ups", "After compression, and on other models", header, rows)


def _budgets(summary: dict[str, Any]) -> Table:
    rows = [
        [
            str(Threat(summary["settings"]["norm"], point["eps"])),
            percent(point["robust_accuracy"]),
            interval(point["robust_interval"]),
        ]
        for point in summary["curve"]
    ]
    return Table("budgets", "Budgets", ["Budget", "Robust accuracy", "95% interval"], rows)


def _out_of(hits: int, total: int) -> str:
    return f"{hits} of {total}; 95% interval {interval(wilson_interval(hits, total))}"


def minimised(summary: dict[str, Any]) -> str:
    distance = summary["settings"]["distance"]
    return "c2" if distance == "ciede2000" else distance
