"""The options that several commands take."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from feint.errors import FeintError


def _in(panel: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel)


Model = Annotated[
    str,
    typer.Option(
        help="A hub name such as timm/resnet18.a1_in1k, file.py:function, a folder written by "
        "feint train, or a checkpoint with --arch.",
    ),
]
Data = Annotated[
    str,
    typer.Option(
        help="cifar10, cifar100 or svhn; a folder of images, flat or one folder per class; a CSV "
        "of files and labels; Parquet; .npz; or one image.",
    ),
]
_INPUT, _RUN = "Model and data", "Run"
Arch = Annotated[str | None, _in(_INPUT, "The network of a bare checkpoint, such as wrn-28-10.")]
Split = Annotated[str, _in(_INPUT, "The split to read, where the data has splits.")]
Limit = Annotated[int | None, _in(_INPUT, "Use only the first N images.", "N")]
Mean = Annotated[
    str | None, _in(_INPUT, "With --std: the network expects (pixels - mean) / std.", "R,G,B")
]
Std = Annotated[str | None, _in(_INPUT, "See --mean. Each takes one number or three.", "R,G,B")]
Size = Annotated[str | None, _in(_INPUT, "Scale and crop images to this size.", "N|HxW")]
Classes = Annotated[
    Path | None, _in(_INPUT, "A text file with the model's class names, one on each line.")
]
LabelOffset = Annotated[int | None, _in(_INPUT, "Add this to each label: -1 if they start at 1.")]
Bpda = Annotated[
    str | None, _in(_INPUT, "Treat this layer as the identity when taking gradients.", "LAYER")
]
Seed = Annotated[int, _in(_RUN, "Seeds all randomness.")]
Device = Annotated[str, _in(_RUN, "auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    str,
    _in(_RUN, "float32 keeps bfloat16 out of the search. Verdicts never use it.", "auto|float32"),
]
Out = Annotated[
    Path | None, _in(_RUN, "The run folder; by default one under runs/. A stopped run continues.")
]

_SHARED = ("split", "limit", "seed", "device", "precision", "out", "classes", "label_offset")


def is_leader() -> bool:
    """Of the workers that torchrun starts, one does the talking."""
    return os.environ.get("RANK", "0") == "0"


def run_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The library's options, from a command's arguments."""
    options = {name: arguments[name] for name in _SHARED}
    options |= {name: arguments[name] and arguments[name].split(",") for name in ("mean", "std")}
    return options | process_options() | {"size": _size(arguments["size"]), "runs": "runs"}


def process_options() -> dict[str, Any]:
    command = shlex.join(["feint", *sys.argv[1:]])
    return {"progress": is_leader(), "distributed": True, "command": command}


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise FeintError(
            f"--size takes a side or height x width, such as 224 or 224x160, not {text}."
        )
    return int(sides[0]), int(sides[-1])
