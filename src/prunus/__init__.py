"""Make any PyTorch model smaller and faster."""

from prunus.analyzing import Analysis, analyze
from prunus.checkpoint import load, save
from prunus.compiler import compile
from prunus.dropping import drop_blocks
from prunus.errors import PrunusError
from prunus.inputs import Inputs
from prunus.masks.formats import load_masks, save_masks
from prunus.masks.semi_structured import to_semi_structured
from prunus.masks.shrinking import shrink
from prunus.masks.sparsifying import sparsify
from prunus.planning.plan import Plan
from prunus.planning.report import Report
from prunus.pruning import prune
from prunus.structure import Block, Frozen, Group, Member
from prunus.tracing.rules.custom import register_rule
from prunus.training.distillation import Distillation
from prunus.training.distilling import distill
from prunus.training.pruner import GradualPruner

__all__ = [
    "Analysis",
    "Block",
    "Distillation",
    "Frozen",
    "GradualPruner",
    "Group",
    "Inputs",
    "Member",
    "Plan",
    "PrunusError",
    "Report",
    "analyze",
    "compile",
    "distill",
    "drop_blocks",
    "load",
    "load_masks",
    "prune",
    "register_rule",
    "save",
    "save_masks",
    "shrink",
    "sparsify",
    "to_semi_structured",
]
