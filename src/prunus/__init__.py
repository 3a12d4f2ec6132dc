"""Make any PyTorch model smaller and faster."""

from prunus.analyzing import Analysis, analyze
from prunus.blocks.block import Block
from prunus.blocks.dropping import drop_blocks
from prunus.checkpoint import load, save
from prunus.compiler import compile
from prunus.errors import PrunusError
from prunus.inputs import Inputs
from prunus.planning.plan import Plan
from prunus.pruning import prune
from prunus.report import Report
from prunus.structure import Frozen, Group, Member
from prunus.tracing.rules.custom import register_rule

__all__ = [
    "Analysis",
    "Block",
    "Frozen",
    "Group",
    "Inputs",
    "Member",
    "Plan",
    "PrunusError",
    "Report",
    "analyze",
    "compile",
    "drop_blocks",
    "load",
    "prune",
    "register_rule",
    "save",
]
