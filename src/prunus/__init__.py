"""Make any PyTorch model smaller and faster."""

from prunus.api import moved  # noqa: F401
from prunus.api.analyze import analyze
from prunus.api.compile import compile
from prunus.api.convert_lora import convert_lora
from prunus.api.distill import distill
from prunus.api.drop_blocks import drop_blocks
from prunus.api.export import export
from prunus.api.prune import prune
from prunus.api.quantize import quantize
from prunus.api.register_library import Library, Preprocessing, register_library
from prunus.api.shrink import shrink
from prunus.api.sparsify import sparsify
from prunus.api.streaming import streaming
from prunus.api.trade_off import trade_off
from prunus.api.trim_vocabulary import trim_vocabulary
from prunus.base.errors import PrunusError
from prunus.base.inputs import Inputs
from prunus.checkpoint import load, save
from prunus.coupling.structure import Block, Frozen, Group, Member
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.plan import Plan, Report
from prunus.libraries.ultralytics import keep_pruned
from prunus.masks.formats import load_masks, save_masks
from prunus.masks.semi_structured import to_semi_structured
from prunus.tracing.rules.custom import register_rule
from prunus.training.distillation import Distillation
from prunus.training.pruner import GradualPruner

__all__ = [
    "Analysis",
    "Block",
    "Distillation",
    "Frozen",
    "GradualPruner",
    "Group",
    "Inputs",
    "Library",
    "Member",
    "Plan",
    "Preprocessing",
    "PrunusError",
    "Report",
    "analyze",
    "compile",
    "convert_lora",
    "distill",
    "drop_blocks",
    "export",
    "keep_pruned",
    "load",
    "load_masks",
    "prune",
    "quantize",
    "register_library",
    "register_rule",
    "save",
    "save_masks",
    "shrink",
    "sparsify",
    "streaming",
    "to_semi_structured",
    "trade_off",
    "trim_vocabulary",
]
