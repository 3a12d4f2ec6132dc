"""What a plan asks of each kind of cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from prunus.surgery import Surgery
from prunus.surgery.checks import Check


class Totals(NamedTuple):
    params: int
    macs: int


class Cut(ABC):
    """One change, stated against the model as the cuts before it leave it.

    A new kind is a subclass, listed in ``storing.CUTS``.
    """

    type: ClassVar[str]  # its name in a stored plan

    @property
    @abstractmethod
    def before(self) -> Totals:
        """Those of the model that the cut was made for."""

    @property
    @abstractmethod
    def after(self) -> Totals:
        """Raises ``PrunusError`` if the cut would break the model."""

    @abstractmethod
    def apply(self, surgery: Surgery, checks: Sequence[Check]) -> list[str]:
        """Make the edits, and return what the user should know about them."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the cut adds to a report's ``to_dict``. Lists under one key are joined."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Raises ``ValueError``, ``TypeError`` or ``LookupError`` on anything malformed."""
