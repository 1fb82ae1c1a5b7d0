"""Stored runs as pages, tables and figures."""

from feint.report.figures import Figure, Series
from feint.report.page import Page, page_for
from feint.report.tables import Table

__all__ = ["Figure", "Page", "Series", "Table", "page_for"]
