"""Make any PyTorch model smaller and faster."""

from prunus.compiler import compile
from prunus.errors import PrunusError
from prunus.inputs import Inputs

__all__ = ["Inputs", "PrunusError", "compile"]
