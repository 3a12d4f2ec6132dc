"""Analyses and reports for people: tables, notebook cells, a page, JSON and Graphviz."""

from prunus.display.displayable import Displayable, export_path
from prunus.display.rows import quantity
from prunus.display.text import table

__all__ = ["Displayable", "export_path", "quantity", "table"]
