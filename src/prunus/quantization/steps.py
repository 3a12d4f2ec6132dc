"""Quantise a model: move outliers, choose precisions, round, and check the result."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from prunus.base.arguments import some
from prunus.base.comparing import is_same
from prunus.base.errors import PrunusError
from prunus.base.inputs import Inputs
from prunus.base.nested import tensors_in
from prunus.base.state import count_bytes
from prunus.calibration.data import Batch
from prunus.calibration.passes import Calibration
from prunus.coupling.selection import Selectors
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.bits_cut import BitsCut, move_outliers
from prunus.cuts.plan.cut import Totals
from prunus.cuts.plan.plan import Report
from prunus.cuts.session import Session
from prunus.quantization.activations import measure_sizes
from prunus.quantization.balancing import balance
from prunus.quantization.channels import find_channels
from prunus.quantization.choosing import Bits, as_asked, spare_activations, spare_weights
from prunus.quantization.damage import measure_damage
from prunus.quantization.gptq import round_with_data
from prunus.quantization.outliers import choose_exponents
from prunus.quantization.weights import QuantizableWeights, find_candidates
from prunus.surgery import Surgery
from prunus.surgery.checks import outputs

SAMPLED = 3  # batches, on which outliers and sensitive layers are found
ADVICE = "more bits, more data, or activations='float'"
NO_DATA = (
    "No data was given, so weights were only rounded to the nearest integers. With data, errors "
    "are corrected and sensitive layers are found"
)
MOVED = (
    "Outliers were moved by rescaling channels in {} tensors. A LoRA made for the floating-point "
    "model does not fit those: add it before quantising, or use quantize with "
    "move_outliers=False."
)
BALANCED = (
    "These have factors for loud inputs: {}. If transformers loads them, do not merge a LoRA into "
    "them, since torchao's dequantize leaves the factors out."
)


def quantize_in(
    session: Session,
    asked: Bits,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    move: bool = True,
) -> Report:
    analysis = session.analyze()
    candidates = find_candidates(session.model, analysis.findings, only, ignore)
    cut = plain_cut(analysis, asked, candidates)
    values: dict[str, Tensor] = {}
    exponents: dict[str, Tensor] = {}
    notes = []
    session.reference()
    if calibration := session.calibration(analysis):
        _require_signal(calibration)
        if move and not candidates.has_adapters:
            exponents = _move_outliers(session, analysis, calibration, candidates)
            notes += [MOVED.format(len(exponents))] if exponents else []
        cut, values = _calibrated(cut, asked, calibration, candidates)
        if balanced := [name for name, weight in cut.weights.items() if weight.exponents]:
            notes.append(BALANCED.format(some(balanced, 3)))
    else:
        has_inputs = asked.bits == 8 and asked.activations == "auto"
        notes.append(NO_DATA + ", and activations are quantised too" * has_inputs + ".")
    whole = replace(analysis.plan_for({}, ()), left_alone={}, frozen=())
    report = replace(whole, cuts=[*whole.cuts, cut]).apply_in(session.surgery, values)
    # Outliers have moved here already, but must yet do so in any other model.
    plan = replace(whole, cuts=[*whole.cuts, replace(cut, exponents=exponents, rounded=None)])
    report = replace(report, plan=plan).noting(*notes, *session.notes)
    return session.judge(report, ADVICE)


def plain_cut(analysis: Analysis, asked: Bits, candidates: QuantizableWeights) -> BitsCut:
    """As it is without data. Raises if there is nothing to quantise."""
    if not analysis.findings.proven:
        raise PrunusError("A model on the meta device has no weights to round. Load them.")
    analysis.require_sound()
    weights = as_asked(asked, candidates, dict(analysis.model.named_parameters()), None)
    if not any(weight.scheme for weight in weights.values()):
        lines = [f"  {name}: {weight.reason}" for name, weight in list(weights.items())[:8]]
        first = "No linear layer, convolution or embedding of this model can be quantised."
        raise PrunusError("\n".join([first, *lines]))
    totals = Totals(analysis.params, analysis.macs)
    return BitsCut(weights, {}, totals, count_bytes(analysis.model), {})


def _calibrated(
    cut: BitsCut, asked: Bits, calibration: Calibration, candidates: QuantizableWeights
) -> tuple[BitsCut, dict[str, Tensor]]:
    """The cut with measured precisions and corrected weights, and new values for the biases."""
    found, tensors = candidates.found, dict(calibration.model.named_parameters())
    static = [name for name in found if asked.activations_of(found[name], True) == "static"]
    weights = as_asked(asked, candidates, tensors, measure_sizes(calibration, static).spans)
    damage = calibration.ranks.agree(measure_damage(calibration.few(SAMPLED), weights))
    if damage and asked.activations == "auto":
        spare_bytes = asked.most_bytes - replace(cut, weights=weights).nbytes
        balanced, damage = balance(calibration.few(SAMPLED), weights, damage, spare_bytes)
        weights |= balanced
        weights |= spare_activations(weights, damage, found)
    corrected, spared = round_with_data(calibration, weights), {}
    if damage:
        left = {name: each * corrected.errors.get(name, 1) for name, each in damage.weights.items()}
        spare_bytes = asked.most_bytes - replace(cut, weights=weights).nbytes
        spared = spare_weights(asked, weights, replace(damage, weights=left), found, spare_bytes)
    rounded = {name: parts for name, parts in corrected.parts.items() if name not in spared}
    biases = dict(bias for name, bias in corrected.biases.items() if name not in spared)
    return replace(cut, weights=weights | spared, rounded=rounded), biases


def _require_signal(calibration: Calibration) -> None:
    """Flat images of several colours can rank units, but their ranges would ruin the model."""
    if all(calibration.ranks.gather(all(map(_is_featureless, calibration.batches)))):
        raise PrunusError(
            "The data is blank: each sample holds one value all over. Pass real samples, or "
            "leave data out. Nothing was changed."
        )


def _is_featureless(batch: Batch) -> bool:
    call = batch.call
    tensors = tensors_in((call.args, call.kwargs) if isinstance(call, Inputs) else batch.raw)
    # A blank image has another value in each channel once it is normalised.
    planes = [x.flatten(-2) if x.dim() > 2 else x for x in tensors if x.dim() and not x.is_sparse]
    planes = [x for x in planes if x.shape[-1] > 1 and x.numel()]
    return bool(planes) and all((x == x[..., :1]).all() for x in planes)


class _Inexact(Exception):
    """Takes a move back."""


def _move_outliers(
    session: Session, analysis: Analysis, calibration: Calibration, candidates: QuantizableWeights
) -> dict[str, Tensor]:
    model, tape = session.model, analysis.findings.tape
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    channels = find_channels(tape, tensors, candidates.ignored | candidates.refused.keys())
    users = [name for name, numbers in channels.users.items() if channels.is_free[numbers].any()]
    sizes = measure_sizes(calibration.few(SAMPLED), users)
    exponents = session.ranks.agree(choose_exponents(channels, sizes, candidates.found, tensors))
    if not exponents:
        return {}
    calls = [run.call for run in tape.eval_runs]
    before = [tensor for call in calls for tensor in outputs(model, call)]
    try:
        with Surgery(model) as trial:
            move_outliers(trial, exponents)
            after = [tensor for call in calls for tensor in outputs(model, call)]
            is_exact = is_same(after, before)
            if not all(session.ranks.gather(is_exact)):
                raise _Inexact
    except _Inexact:
        session.notes.append("Outliers stayed in place, since moving them changed the output.")
        return {}
    return exponents
