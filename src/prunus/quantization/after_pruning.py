"""Quantise each pruned model at once, so that budgets, floors and curves count the bits."""

from __future__ import annotations

from collections.abc import Callable

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.plan import Report
from prunus.cuts.session import Session
from prunus.quantization.choosing import Bits
from prunus.quantization.steps import ADVICE, plain_cut, quantize_in
from prunus.quantization.weights import find_candidates

RESERVE = 0.02  # of a budget of bytes, for sensitive layers and for groups that are filled up


def asked_for(bits: object, keep_bytes: object = None, speedup: object = None) -> Bits | None:
    if bits is None:
        if keep_bytes is not None:
            raise PrunusError("keep_bytes goes with bits. Without them, use keep_params.")
        return None
    if speedup is not None:
        raise PrunusError(
            "speedup is timed in floating point, so it does not go with bits. Prune and then "
            "quantise, or use trade_off."
        )
    asked = Bits.of(bits, None, "auto")
    require("torchao")
    return asked


def rounding(asked: Bits | None, round_to: int | None) -> int | None:
    """Widths that fill their groups waste no bytes."""
    return asked.group_size if asked and round_to is None else round_to


def then_quantize(session: Session, asked: Bits) -> Callable[[Report], Report]:
    """The last step of a pruning. Its quality is measured against the dense model."""

    def finish(pruned: Report) -> Report:
        quantized = quantize_in(session, asked)
        size = quantized.to_dict()["bytes_after"]
        if size > asked.most_bytes:
            raise PrunusError(
                f"The model came to {size:,} bytes, over the budget of {asked.most_bytes:,.0f}, "
                "since its widths do not fill their groups. Nothing was changed. Leave round_to "
                "out, or use keep_params."
            )
        return pruned.then(quantized).judged(quantized.quality, f"a lighter cut, {ADVICE}")

    return finish


def share_within_bytes(analysis: Analysis, asked: Bits, least: float) -> float:
    """The share of the parameters to keep for ``asked.most_bytes``. ``least`` can be reached."""
    cut = plain_cut(analysis, asked, find_candidates(analysis.model, analysis.findings, None, None))
    # What a parameter saves at the least. At 4 bits, that includes its part of a 2-byte scale.
    each = asked.bits / 8 + (2 / asked.group_size if asked.group_size else 0)
    if cut.nbytes <= asked.most_bytes:
        return 1.0
    share = 1 - (cut.nbytes - (1 - RESERVE) * asked.most_bytes) / each / analysis.params
    if share < least:
        lowest = (cut.nbytes - (1 - least) * analysis.params * each) / (1 - RESERVE)
        raise PrunusError(
            f"At {asked.bits} bits, the least keep_bytes within reach is about "
            f"{lowest / cut.dense_bytes:.3f}. Ask for more, or widen kinds or max_ratio."
        )
    return share
