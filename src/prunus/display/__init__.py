"""Analyses and reports for people: tables, notebook cells, a page, JSON and Graphviz."""

from prunus.display.rows import change, quantity
from prunus.display.shown import Shown, export_path
from prunus.display.text import as_text, table

__all__ = ["Shown", "as_text", "change", "export_path", "quantity", "table"]
