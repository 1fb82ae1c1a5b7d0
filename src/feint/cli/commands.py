"""The commands. They import the library only when they run, so that --help is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

import feint
from feint.cli import arguments as shared
from feint.errors import FeintError
from feint.settings import number

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Find out how robust an image classifier really is.

    Try `feint demo`, then `feint evaluate --model timm/resnet18.a1_in1k --data photos/`.
    """
    if version or context.invoked_subcommand is None:
        typer.echo(f"feint {feint.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
@shared.taking(shared.target_options, shared.input_options, shared.run_options)
def evaluate(
    model: shared.Model,
    data: shared.Data,
    eps: Annotated[
        list[str] | None,
        typer.Option(
            help="The budget on pixels from 0 to 1, such as 8/255 or 0.031. Several give a curve.",
            show_default="8/255",
        ),
    ] = None,
    norm: Annotated[str, typer.Option(help="The budget's norm.", metavar="linf|l2")] = "linf",
    attack: Annotated[
        list[str] | None,
        typer.Option(
            help="auto, fb-pgd, fgsm, pgd, cw, apgd-ce, apgd-t, fab-t, square or autoattack. "
            "Settings ride on the name: `fb-pgd:steps=100,targets=50`. Repeat it to chain attacks.",
            show_default="auto",
        ),
    ] = None,
    fail_under: Annotated[
        str | None,
        typer.Option(
            help="Exit with status 1 below this robust accuracy: 0.4 or 40%.", metavar="X"
        ),
    ] = None,
    **options: Any,
) -> None:
    """Measure robust accuracy: the share of images that stay right under attack.

    The default attack needs no tuning, and looks for masked gradients by itself:

    `feint evaluate --model net.py:build --data cifar10 --eps 8/255 --limit 1000`
    """
    gate = None if fail_under is None else _share(fail_under)
    from feint.cli import printing

    result = feint.evaluate(model, data, eps=eps or "8/255", norm=norm, attacks=attack, **options)
    printing.show_run(result.summary, result.path)
    if gate is not None and result.robust_accuracy < gate:
        typer.echo(
            f"feint: Robust accuracy {result.robust_accuracy:.2%} is under {gate:.2%}.", err=True
        )
        raise typer.Exit(1)


@app.command()
@shared.taking(shared.target_options, shared.input_options, shared.run_options)
def minimize(
    model: shared.Model,
    data: shared.Data,
    attack: Annotated[
        str,
        typer.Option(
            help="auto, aho-lambda, perc-al, perc-cw, ddn, cw-l2 or i-fgsm. Settings ride on the "
            "name: `aho-lambda:ratio=0.5`."
        ),
    ] = "auto",
    distance: Annotated[
        str | None,
        typer.Option(
            help="What to minimise.", metavar="ciede2000|l2|linf", show_default="ciede2000"
        ),
    ] = None,
    targeted: Annotated[
        bool,
        typer.Option("--targeted", help="Reach the data's target classes, or else random ones."),
    ] = False,
    target: Annotated[
        str | None, typer.Option(help="Reach this class, by name or number.", metavar="CLASS")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="Steps per image.", show_default="100")] = None,
    confidence: Annotated[float, typer.Option(help="The lead in the logits that counts.")] = 0.0,
    mask: Annotated[
        Path | None, typer.Option(help="An image that is white where changes are allowed.")
    ] = None,
    survival: Annotated[
        bool, typer.Option("--survival", help="Also test the results under JPEG and fewer bits.")
    ] = False,
    transfer: Annotated[
        list[str] | None, typer.Option(help="Also test the results on this model.", metavar="MODEL")
    ] = None,
    **options: Any,
) -> None:
    """Find the least visible change that fools the model, and save it as PNG.

    `feint minimize --model timm/resnet18.a1_in1k --data cat.jpg --target toaster`
    """
    from feint.cli import printing

    result = feint.minimize(
        model,
        data,
        attack=attack,
        distance=distance,
        steps=steps,
        targeted=targeted,
        targets=target,
        confidence=confidence,
        mask=mask,
        survival=survival,
        transfer=transfer or (),
        **options,
    )
    printing.show_run(result.summary, result.path)


@app.command()
@shared.taking(shared.input_options, shared.run_options)
def train(
    defense: Annotated[
        str,
        typer.Option(
            help="standard, madry, trades, bat, fs, gce or fb-pgd-d. Settings ride on the name: "
            "`trades:beta=3`."
        ),
    ],
    arch: Annotated[
        str,
        typer.Option(
            help="wrn-D-K, resnet18, mobilenetv2, densenet121, timm/NAME or file.py:function."
        ),
    ],
    data: shared.Data,
    epochs: Annotated[int, typer.Option(help="Shorter runs drop the rate sooner.")] = 200,
    eps: Annotated[str, typer.Option(help="The L∞ budget to train against.")] = "8/255",
    lr: Annotated[
        float | None, typer.Option(help="The first learning rate.", show_default="0.1; SVHN 0.01")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Over all workers.", show_default="128; fs 60")
    ] = None,
    drops: Annotated[
        str | None, typer.Option(help="Epochs after which the rate falls.", show_default="60,90")
    ] = None,
    flip: Annotated[
        bool | None, typer.Option(help="Mirror images at random.", show_default="unless SVHN")
    ] = None,
    **options: Any,
) -> None:
    """Train a defended model. Its folder is a --model for the other commands.

    `feint train --defense madry --arch wrn-16-2 --data cifar10 --epochs 30 --out madry`
    """
    from feint.cli import printing

    run = feint.train(
        defense,
        arch,
        data,
        epochs=epochs,
        eps=eps,
        lr=lr,
        batch_size=batch_size,
        drops=drops,
        flip=flip,
        on_epoch=printing.show_epoch,
        **options,
    )
    printing.show_run(run.summary, run.path)


@app.command()
@shared.taking(shared.run_options)
def study(
    recipe: Annotated[str, typer.Argument(help="fb-pgd, aho-lambda, or your own TOML file.")],
    scale: Annotated[
        str | None, typer.Option(help="small or full.", show_default="the recipe's first")
    ] = None,
    variable: Annotated[
        list[str] | None,
        typer.Option("--set", help="Change one of the scale's variables.", metavar="NAME=VALUE"),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run only this experiment.", metavar="NAME")
    ] = None,
    **options: Any,
) -> None:
    """Run a grid of trainings and attacks, and make its tables and figures.

    Finished cells are reused, so you can stop it and start it again:

    `feint study fb-pgd --scale small`
    """
    from feint.cli import printing

    result = feint.study(
        recipe,
        scale=scale,
        variables=dict(assignment.partition("=")[::2] for assignment in variable or ()),
        only=only or (),
        **options,
    )
    printing.show(result.tables, result.findings, result.path)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders.")],
    out: Annotated[
        Path | None,
        typer.Option(help="A folder, or an .html file for the page alone.", show_default=False),
    ] = None,
) -> None:
    """Write one page for one or several runs, with Markdown, LaTeX, CSV, SVG and PDF exports."""
    typer.echo(f"Report: {feint.write_report(runs, out)}")


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Where to put the runs and the picture.")] = Path(
        "runs/demo"
    ),
    device: shared.Device = "auto",
) -> None:
    """Run both papers' attacks on sample photos with a small hub model."""
    from feint.cli import printing
    from feint.studies.demo import run_demo

    picture = run_demo(out, printing.show_run, device=device, progress=True)
    typer.echo(f"Picture: {picture}")


def _share(text: str) -> float:
    share = number(text.removesuffix("%"), "--fail-under") / (100 if text.endswith("%") else 1)
    if not 0 <= share <= 1:
        raise FeintError(f"--fail-under takes a fraction such as 0.4, or 40%, not {text}.")
    return share
