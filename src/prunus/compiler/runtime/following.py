"""Keeps up with a model: which graphs still hold, and which derived weights must be made again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.capture.watch import StructureWatch, TensorWatch
from prunus.compiler.passes.prepare import Derivation, WeightList, WeightStore
from prunus.compiler.runtime.building import plain_tensors


class ModelFollower:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.walk: ModelWalk
        self.store = WeightStore()
        self.revision = 0
        """Goes up whenever the graphs made so far stop being right."""
        self.varying_floats: tuple[str, ...] = ()
        """The paths of the floats that have changed, which graphs take as inputs."""
        self.float_values: list[float] = []
        self._signature: list[Any] = []
        self._floats: dict[str, float] = {}
        self.scale = 1.0
        self._structure_watch: StructureWatch | None = None
        self._tensor_watch: TensorWatch | None = None
        self._is_current = False

    def catch_up(self) -> None:
        """Look for changes. This is all that a call pays for them when there are none."""
        structure, tensors = self._structure_watch, self._tensor_watch
        if tensors is not None:
            tensors.check_samples()
        if structure is not None and structure.same():
            if tensors is None and not self.store.values:
                return
            if tensors is not None and tensors.same_values():
                return
            if tensors is not None and tensors.same_memory():
                self._is_current = False
                return
        self.read_again()

    def read_again(self) -> None:
        """Walk the model. A weight that no graph uses yet is not watched, and may have changed."""
        self._structure_watch = None
        self._is_current = False
        walk = ModelWalk(self._model)
        if not walk.obstacle:
            self._compare(walk)
        self.walk = walk
        self._structure_watch = StructureWatch(walk)

    def forget_values(self) -> None:
        self.store.forget_stamps()
        self._structure_watch = None

    def keep(self, derivations: Iterable[Derivation]) -> None:
        self.store.keep(derivations)
        self._is_current = False

    def weights(self, keys: list[str], scale: float) -> WeightList:
        """These derived weights, up to date, with every LoRA scaled by ``scale``."""
        if not self._is_current or scale != self.scale:
            self._is_current = False
            self._tensor_watch = None  # it keeps the memory of replaced weights alive
            with plain_tensors():
                self._tensor_watch = self.store.update(self.walk.weights, scale)
            self.scale = scale
            self._is_current = True
        return self.store.select(keys)

    def _compare(self, walk: ModelWalk) -> None:
        if walk.signature != self._signature:
            self._signature = walk.signature
            self.store = WeightStore()
            self._tensor_watch = None
            self.varying_floats = tuple(path for path in self.varying_floats if path in walk.floats)
            self.revision += 1
        else:
            changed = {path for path, x in walk.floats.items() if x != self._floats[path]}
            if not changed.issubset(self.varying_floats):
                self.varying_floats = tuple(sorted(changed.union(self.varying_floats)))
                self.revision += 1
        self._floats = walk.floats
        self.float_values = [walk.floats[path] for path in self.varying_floats]
