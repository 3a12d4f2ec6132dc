"""Analyses and reports for people: tables, notebook cells, a page, JSON and Graphviz."""

from prunus.display.rows import quantity
from prunus.display.shown import Shown, export_path
from prunus.display.text import table

__all__ = ["Shown", "export_path", "quantity", "table"]
