"""Check the groups by experiment: shuffling an operator's inputs must shuffle its outputs alike.

If that holds for every operator, shuffling a group's members leaves the model's output as it was.
Each distinct operator is replayed once, on random fp32 values. So fresh weights hide no fault,
half precision adds no noise, and a failure names the operator.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from prunus.base.comparing import difference
from prunus.base.nested import leaves
from prunus.base.private import schema
from prunus.tracing.algebra.axes import Reason
from prunus.tracing.algebra.layout import FIXED, Atoms, Box, Factor, Layout
from prunus.tracing.tape import Node, Origin, Role, Tape, Value

TOLERANCE = {torch.float32: 1e-3, None: 5e-2}  # relative; None is the model's own precision
SHORT = 5  # dimensions that hold no group are cut to this length where the operator allows it


def disprove(
    tape: Tape, atoms: Atoms, live: Collection[int], outer: Mapping[int, tuple[int, ...]]
) -> dict[int, Reason]:
    """The atoms that pass through an operator which does not treat them as its rule says."""
    failed: dict[int, Reason] = {}
    verdicts: dict[str, bool] = {}
    noise = _Noise()
    for node in tape.nodes:
        # Indices of chosen units change with the order, so their operators cannot be compared.
        if node.role in (Role.SOURCE, Role.OPAQUE) or node.chosen or not node.outputs:
            continue
        present = atoms.of(axis for value in node.inputs + node.outputs for axis in value.axes)
        moved = [atom for atom in present if atom in live]
        if not moved:
            continue
        trial = _Replay(node, atoms, moved, outer, noise)
        if trial.signature not in verdicts:
            verdicts[trial.signature] = trial.holds()
        if not verdicts[trial.signature]:
            text = f"reordering its units changes what {node.name} computes"
            failed = dict.fromkeys(moved, Reason(text, node.place, node.name)) | failed
    return failed


class _Noise:
    """Windows into one buffer of random numbers, which is cheaper than drawing for each tensor."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.buffer = torch.empty(0, device="cpu")
        self.offset = 0

    def take(self, shape: list[int]) -> Tensor:
        count, self.offset = torch.Size(shape).numel(), (self.offset + 97) % 4096
        if len(self.buffer) < count + 4096:
            size = (count + 4096,)
            self.buffer = torch.randn(
                size, generator=self.generator, dtype=torch.float32, device="cpu"
            )
        return self.buffer[self.offset : self.offset + count].view(shape)


class _Replay:
    def __init__(
        self,
        node: Node,
        atoms: Atoms,
        moved: list[int],
        outer: Mapping[int, tuple[int, ...]],
        noise: _Noise,
    ) -> None:
        self.node, self.atoms, self.noise = node, atoms, noise
        # Renumbered, so that the same operator in another layer has the same signature.
        involved = dict.fromkeys([*moved, *(a for atom in moved for a in outer.get(atom, ()))])
        self.numbers = {atom: number for number, atom in enumerate(involved)}
        self.moved = len(moved)
        self.outer = {
            self.numbers[a]: [self.numbers[b] for b in outer[a]] for a in moved if a in outer
        }
        described = node.arguments(self.layouts), list(map(self.layouts, node.outputs))
        self.signature = repr((node.func, described, self.moved, self.outer))

    def layouts(self, value: Value) -> list[Layout | int]:
        return [
            tuple(map(self._renumber, self.atoms.layout(axis)))
            if self.numbers.keys() & self.atoms.of([axis])
            else axis.size
            for axis in value.axes
        ]

    def _renumber(self, box: Box) -> Box:
        factors = (Factor(self.numbers.get(f.atom, FIXED), f.size, f.stride) for f in box.factors)
        return Box(box.offset, tuple(factors))

    def holds(self) -> bool:
        """An operator that takes none of the stand-ins is left to its rule."""
        node = self.node
        # Some kernels trust their integer arguments and read out of bounds if those are made up.
        counts = [value for value in node.inputs if _is_integer(value)]
        if node.name != "embedding" and any(value.sample is None for value in counts):
            return True
        checks_shapes = node.func.namespace == "aten" and node.role is not Role.RECURRENCE
        checks_shapes &= node.name != "as_strided"
        may_shorten = checks_shapes and (not counts or node.name == "embedding")
        if may_shorten and self._attempt(SHORT, torch.float32):
            return True
        verdict = self._attempt(None, torch.float32)
        return (self._attempt(None, None) if verdict is None else verdict) is not False

    def _attempt(self, limit: int | None, dtype: torch.dtype | None) -> bool | None:
        tensors: dict[Value, Tensor] = {}

        def stand_in(value: Value) -> Tensor:
            if value not in tensors:
                tensors[value] = self._stand_in(value, limit, dtype)
            return tensors[value].clone() if schema(self.node.func).is_mutable else tensors[value]

        def agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
            pairs = zip(self.node.outputs, ours, theirs, strict=True)
            errors = (difference([a], [b]) for value, a, b in pairs if value.refers is None)
            return all(error <= TOLERANCE[dtype] for error in errors)

        try:
            want = self._run(stand_in)
            got = self._run(lambda value: self._shuffle(stand_in(value), value))
            if limit and not all(tensor.numel() for tensor in want):
                return None
            if agree(got, list(map(self._shuffle, want, self.node.outputs))):
                return True
            return not agree(self._run(stand_in), want)  # a random operator proves nothing
        except (RuntimeError, ValueError, IndexError):
            return None

    def _run(self, supply: Any) -> list[Tensor]:
        args, kwargs = self.node.arguments(supply)
        if self.node.name == "as_strided":  # it reads memory, which must lie as it did
            x = self.node.inputs[0]
            args = (args[0].new_empty_strided(x.shape, x.stride).copy_(args[0]), *args[1:])
        return leaves(self.node.func(*args, **kwargs), Tensor)

    def _stand_in(self, value: Value, limit: int | None, dtype: torch.dtype | None) -> Tensor:
        pairs = zip(self.layouts(value), value.shape, strict=True)
        shape = [min(size, limit or size) if isinstance(how, int) else size for how, size in pairs]
        device = "cpu" if self.node.func.namespace == "aten" else value.device
        if value.dtype.is_complex:
            return torch.complex(self.noise.take(shape), self.noise.take(shape)).to(device)
        if value.dtype.is_floating_point:
            tensor = self.noise.take(shape)
            if self.node.role is Role.RECURRENCE and value.origin is Origin.WEIGHT:
                tensor = tensor * shape[-1] ** -0.5  # larger weights make it chaotic
            if self.node.func.namespace != "aten" and not self.atoms.of(value.axes):
                tensor = tensor.abs().frac()  # such as boxes, whose first column is an index
            return tensor.to(device, dtype or value.dtype)
        if value.sample is None or value.sample.shape != value.shape:
            return torch.full(shape, value.dtype == torch.bool, dtype=value.dtype, device=device)
        tensor = value.sample[tuple(map(slice, shape))].to(device)
        return (
            tensor.clamp(max=limit - 1) if limit and value.dtype != torch.bool else tensor.clone()
        )

    def _shuffle(self, tensor: Tensor, value: Value) -> Tensor:
        layouts = {d: how for d, how in enumerate(self.layouts(value)) if not isinstance(how, int)}
        if any(tensor.shape[dim] != value.shape[dim] for dim in layouts):
            raise ValueError("shortening the inputs changed a group's width")
        for atom, others in self.outer.items():
            tensor = _roll_first_section(tensor, layouts, atom, others)
        shifts = {atom: 1 + atom for atom in range(self.moved)}
        for dim, layout in layouts.items():
            tensor = tensor.index_select(dim, _rolled(layout, shifts).to(tensor.device))
        return tensor


def _is_integer(value: Value) -> bool:
    return not (
        value.dtype.is_floating_point or value.dtype.is_complex or value.dtype == torch.bool
    )


def _rolled(layout: Layout, shifts: Mapping[int, int]) -> Tensor:
    order = torch.empty(sum(box.size for box in layout), dtype=torch.long, device="cpu")
    for box in layout:
        grid = rolled = box.grid()
        for dim, factor in enumerate(box.factors):
            if factor.atom in shifts:
                rolled = rolled.roll(1 + (shifts[factor.atom] - 1) % (factor.size - 1), dim)
        order[grid.flatten()] = rolled.flatten()
    return order


def _roll_first_section(
    tensor: Tensor, layouts: dict[int, Layout], atom: int, others: list[int]
) -> Tensor:
    def first(dim: int, boxes: list[Box], among: list[int]) -> Tensor:
        mask = torch.zeros(tensor.shape[dim], dtype=torch.bool, device="cpu")
        for box in boxes:
            mask[box.grid()[tuple(0 if f.atom in among else slice(None) for f in box.factors)]] = (
                True
            )
        return mask.view(-1, *[1] * (tensor.dim() - dim - 1)).to(tensor.device)

    for dim, layout in layouts.items():
        for box in (box for box in layout if atom in box.atoms):
            mask = first(dim, [box], others)
            for other in set(others).difference(box.atoms):
                where = next(
                    d for d, boxes in layouts.items() if all(other in b.atoms for b in boxes)
                )
                mask = mask & first(where, list(layouts[where]), [other])
            rolled = tensor.index_select(dim, _rolled(layout, {atom: 1}).to(tensor.device))
            tensor = torch.where(mask, rolled, tensor)
    return tensor
