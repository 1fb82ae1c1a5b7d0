"""The self-contained HTML page, and the export of its tables and figures."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from feint.geometry.pictures import encode
from feint.report import curves, views
from feint.report.figures import Figure
from feint.report.gallery import Example, examples
from feint.report.tables import Table
from feint.runs import Run
from feint.runs.atomic import write_atomically

_PROVENANCE = ("settings", "search", "versions", "model_hash", "data_hash", "seconds")


@dataclass
class Page:
    title: str
    subtitle: str = ""
    verdicts: Sequence[views.Verdict] = ()
    findings: Sequence[str] = ()
    blocks: list[Table | Figure] = field(default_factory=list)
    examples: Sequence[Example] = ()
    commands: Sequence[str] = ()
    provenance: str = ""
    assurance: str = ""
    """Shown where there are no findings."""

    def write(self, path: Path) -> Path:
        write_atomically(path, _template().render(page=self).encode(errors="replace"))
        return path

    def export(self, folder: Path) -> None:
        """Each table as Markdown, LaTeX and CSV, and each figure as SVG and PDF."""
        for block in self.blocks:
            if isinstance(block, Table):
                texts = {"md": block.markdown(), "tex": block.latex(), "csv": block.csv()}
                files = {
                    f"tables/{block.name}.{kind}": text.encode() for kind, text in texts.items()
                }
            else:
                files = {
                    f"figures/{block.name}.{kind}": block.render(kind) for kind in ("svg", "pdf")
                }
            for name, content in files.items():
                write_atomically(folder / name, content)


def page_for(runs: Sequence[Run]) -> Page:
    """One run in full, or several side by side."""
    commands = [run.summary["command"] for run in runs if run.summary["command"]]
    if len(runs) > 1:
        findings = [
            f"{views.run_name(run, runs)}: {finding}"
            for run in runs
            for finding in run.summary["findings"]
        ]
        blocks: list[Table | Figure] = [*views.comparisons(runs), *curves.figures(runs)]
        return Page(
            f"{len(runs)} runs compared", findings=findings, blocks=blocks, commands=commands
        )
    (run,) = runs
    summary = run.summary
    return Page(
        "/".join(Path(summary["model"]).parts[-2:]),
        f"{summary['images']:,} images of {summary['data']}",
        views.verdicts(summary),
        summary["findings"],
        [*views.main_tables(summary), *curves.figures(runs), views.detail_table(run)],
        examples(run),
        commands,
        json.dumps({key: summary[key] for key in _PROVENANCE}, indent=2),
        views.assurance(summary),
    )


@cache
def _template() -> Template:
    def embedded(kind: str, content: bytes) -> str:
        return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

    environment = Environment(
        loader=PackageLoader("feint.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["table"] = lambda block: isinstance(block, Table)
    environment.filters["png"] = lambda image: embedded("png", encode(image, "PNG"))
    environment.filters["svg"] = lambda figure: embedded("svg+xml", figure.render("svg"))
    return environment.get_template("page.html")
