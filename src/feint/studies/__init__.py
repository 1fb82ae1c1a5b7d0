"""Grids of trainings and attacks, described in TOML, and the papers' own."""

from feint.studies.running import Study, study

__all__ = ["Study", "study"]
