"""The one way in which prunus changes a model: a list of edits, applied as a transaction."""

from prunus.surgery.edits import Edit, Quantize, Restructure, SetAttribute, SetValue, Slice
from prunus.surgery.history import History, history
from prunus.surgery.transaction import Surgery

__all__ = [
    "Edit",
    "History",
    "Quantize",
    "Restructure",
    "SetAttribute",
    "SetValue",
    "Slice",
    "Surgery",
    "history",
]
