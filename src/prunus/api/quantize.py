"""``quantize``: store a model's weights in 8 or 4 bits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from prunus.base.extras import require
from prunus.base.ranks import Distributed
from prunus.calibration.data import Progress
from prunus.calibration.memory import MAX_MEMORY
from prunus.calibration.splitting import HELD_OUT
from prunus.coupling.selection import Selectors
from prunus.cuts.plan.plan import Report
from prunus.cuts.session import open_session
from prunus.quantization.choosing import Bits
from prunus.quantization.steps import quantize_in


def quantize(
    model: Any,
    example: Any = None,
    *,
    bits: Literal[8, 4] = 8,
    data: Iterable[Any] | None = None,
    group_size: int | None = None,
    activations: Literal["auto", "dynamic", "float"] = "auto",
    move_outliers: bool = True,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    max_memory: int = MAX_MEMORY,
    distributed: Distributed = True,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Report:
    """Quantise linear layers, convolutions and embeddings, in place. Do this after any pruning.

    The model keeps its class and still runs eagerly. If anything fails, it stays exactly as it was.

    Args:
        model: Any module with floating-point weights.
        example: One input, as for ``prune``.
        bits: 8 gives each output channel a scale. 4 gives one to each group of weights.
        data: Batches in the form of the example, with no labels needed. Rounding errors are then
            corrected, and the few sensitive layers keep a higher precision.
        group_size: At 4 bits, how many weights share a scale. By default 32.
        activations: At 8 bits with data, "auto" also quantises the inputs of linear layers
            (dynamically) and of convolutions (statically), unless they are sensitive. "dynamic"
            does so for all linear layers, also without data, and "float" for no layer.
        move_outliers: With data, rescale channels between layers where that is exact and eases
            rounding. Pass False if LoRAs of the floating-point model will be added later.
        only: Selectors (names, globs or modules) of the only layers to quantise.
        ignore: Selectors of layers to leave as they are.
        max_memory: The bytes that calibration may hold, beside the model.
        distributed: Under ``torchrun``, call this on all ranks, which then share the data. Pass a
            process group for those ranks only, or False to work alone.
        more_examples: Further inputs, which reach code that the example does not.
        progress: Called with the name of a stage, the steps done in it and their total.
    """
    asked = Bits.of(bits, group_size, activations)
    require("torchao")
    with open_session(
        model,
        example,
        more_examples,
        data=data,
        max_memory=max_memory,
        distributed=data is not None and distributed,
        progress=progress,
        hold_out=HELD_OUT,
    ) as session:
        return quantize_in(session, asked, only, ignore, move_outliers)
