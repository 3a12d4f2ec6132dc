"""Analyses and reports for people: tables, notebook cells, a page, JSON and Graphviz."""

from prunus.display.rows import change, quantity
from prunus.display.shown import Shown
from prunus.display.text import as_text, table

__all__ = ["Shown", "as_text", "change", "quantity", "table"]
