"""Run folders: how results are stored, continued, shared between workers and read back."""

from feint.runs.folder import RunFolder
from feint.runs.journal import Journal
from feint.runs.run import Run, load_run
from feint.runs.team import Team

__all__ = ["Journal", "Run", "RunFolder", "Team", "load_run"]
