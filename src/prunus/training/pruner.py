"""``GradualPruner``: prune a model while it trains, from your own loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.base.state import count_parameters, named_tensors
from prunus.base.support import require_supported, unwrap
from prunus.coupling.selection import Kinds, Ratio, Selectors
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.plan import Plan
from prunus.cuts.session import open_session
from prunus.cuts.width.goals import Target
from prunus.masks.formats import Masks, MaskSource, nested, read_masks
from prunus.surgery.cutting import require_same_model
from prunus.training import optimizers, parallel
from prunus.training.copies import Copies
from prunus.training.holding import HeldMasks
from prunus.training.options import (
    FROM_GRADIENTS,
    STRENGTH,
    PrunerOptions,
    Ranking,
    Regularizer,
    explains_options,
    hints_at_options,
)
from prunus.training.rewinding import Ticket
from prunus.training.schedule import Curve, Schedule
from prunus.training.structured import UnitPruning
from prunus.training.weights import WeightPruning

FORMAT = 1
# Taylor and Fisher scores go stale, so they cover only this many steps before each event.
TAYLOR_STEPS = 16


@explains_options
class GradualPruner:
    """Prunes on a schedule. Call ``step()`` after each optimizer step, or after each epoch.

    Give one goal. ``ratio``, ``keep_macs`` and ``keep_params`` remove whole units, and need an
    example. ``sparsity`` masks single weights. ``masks`` holds your own masks at zero.

    Args:
        model: The model in training, also inside DDP or ``torch.compile``.
        example: One input as for ``prunus.prune``, or the result of ``prunus.analyze``.
        optimizer: The optimizer that trains the model, or a list of them.
        state: A ``state_dict()`` to resume from, also with a model that is already shrunk.
    """

    @hints_at_options
    def __init__(
        self,
        model: nn.Module,
        example: Any = None,
        *,
        optimizer: Optimizer | list[Optimizer],
        state: Mapping[str, Any] | None = None,
        ratio: Ratio | None = None,
        keep_macs: float | None = None,
        keep_params: float | None = None,
        sparsity: Ratio | None = None,
        masks: MaskSource | None = None,
        shrink: bool = True,
        pattern: str = "unstructured",
        global_ranking: bool = False,
        max_ratio: Ratio | None = None,
        kinds: Kinds | None = None,
        only: Selectors | None = None,
        ignore: Selectors | None = None,
        round_to: int | None = None,
        more_examples: Iterable[Any] = (),
        schedule: Curve | None = None,
        start: int | None = None,
        end: int | None = None,
        every: int | None = None,
        importance: Ranking | None = None,
        regularizer: Regularizer | None = None,
        strength: float = STRENGTH,
        rewind_to: int | None = None,
        copies: Any = (),
    ) -> None:
        self._options = read = PrunerOptions.read(locals())
        self._model = unwrap(model)
        parallel.require_unflattened(self._model)
        parallel.reshard(self._model)
        self._parameters = dict(self._model.named_parameters())
        self._optimizers = optimizers.read_optimizers(optimizer, self._parameters.values())
        self._schedule = Schedule.of(read.schedule, read.start, read.end, read.every)
        if read.rewind_to is not None and read.rewind_to >= self._schedule.end:
            raise PrunusError(
                f"rewind_to must come before the last event, at {self._schedule.end}."
            )
        self._copies = Copies(self._model, read.copies)
        self._copies.resize()
        read.leave_out(self._copies.inside())
        self._held = HeldMasks(self._model, self._copies)
        self._method = self._choose_method(example, state)
        self._ticket: Ticket | None = None
        self.steps = 0
        self._progress = 1.0 if self._method is None else 0.0
        if state is not None:
            self.load_state_dict(state)
        elif read.masks is not None:
            self._hold(read_masks(self._model, read.masks))
        self._take_ticket()
        self._hooks = [each.register_step_post_hook(self._held.apply) for each in self._optimizers]
        if read.regularizer or read.importance in FROM_GRADIENTS:
            self._hooks += [optimizers.before_update(o, self._look) for o in self._optimizers]

    def step(self) -> bool:
        """Count one step, and prune if that is due. Returns whether it was."""
        self.steps += 1
        self._take_ticket()
        due = self._schedule.progress(self.steps)
        if due <= self._progress or self._method is None:
            return False
        parallel.reshard(self._model)
        self._copies.resize()  # an unfit one is refused before anything changes
        changed = self._method.prune(due, parallel.ranks_of(self._model), self._ticket)
        if changed and self._ticket is not None:
            self._copies.restart(self._ticket.values)
        self._progress = due
        self._ticket = self._ticket if due < 1 else None
        return True

    @property
    def done(self) -> bool:
        """Whether the goal is reached. Choose the best model, and stop early, only from then on."""
        return self._progress >= 1

    @property
    def masks(self) -> Masks:
        """What is being held at zero, in the format that ``prunus.shrink`` takes."""
        return nested(self._held.get())

    @property
    def plan(self) -> Plan:
        """The units kept so far, as a plan for a model of the dense shapes."""
        if not isinstance(self._method, UnitPruning):
            raise PrunusError("This pruner masks single weights, so it has masks and no plan.")
        return self._method.plan

    @property
    def figures(self) -> dict[str, float]:
        """The model's present parameters and MACs, and the share of parameters that is masked."""
        params = count_parameters(self._model)
        figures = {"params": float(params), "sparsity": self._held.zeros / params}
        if isinstance(self._method, UnitPruning):
            figures["macs"] = float(self._method.macs)
        return figures

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors. Under FSDP2, every rank must call this."""
        return {
            "format": FORMAT,
            "goal": self._options.describe(),
            "steps": self.steps,
            "progress": self._progress,
            "masks": {name: mask.cpu() for name, mask in self._held.get().items()},
            "method": None if self._method is None else self._method.state_dict(),
            "ticket": None if self._ticket is None else self._ticket.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call this before loading the model's weights, since it gives the model their shapes.

        Args:
            state: The ``state_dict()`` of a pruner with the same goal.
        """
        self._require_ours(state)
        parallel.reshard(self._model)
        with _reading_state():
            steps, progress = int(state["steps"]), float(state["progress"])
            masks, tensors = dict(state["masks"]), named_tensors(self._model)
            for name, mask in masks.items():
                if mask.shape != tensors[name].shape:
                    raise ValueError(f"{name} has another shape")
            ticket = None
            if state["ticket"] is not None:
                ticket = Ticket(self._model, self._optimizers)
                ticket.load_state_dict(state["ticket"])
            if self._method is not None:
                self._method.load_state_dict(state["method"])
        self._held.set(masks)
        self.steps, self._progress, self._ticket = steps, progress, ticket

    def remove(self) -> None:
        """Let go of the optimizer. The zeros stay until training moves them."""
        for hook in self._hooks:
            hook.remove()

    def _choose_method(
        self, example: Any, state: Mapping[str, Any] | None
    ) -> UnitPruning | WeightPruning | None:
        model, options = self._model, self._options
        if options.masks is not None:
            return None
        if not options.removes_units:
            findings = None if example is None else self._analysed(example).findings
            return WeightPruning(model, findings, options, self._held)
        if example is None:
            raise PrunusError(
                "Removing whole units needs an example input, to find what is coupled."
            )
        if options.shrink:
            self._require_resizable()
        if isinstance(example, Analysis):
            runs = example.findings.tape.runs
            calls = [run.call for run in runs if run.finished and not run.training]
        else:
            calls = [as_call(each) for each in (example, *options.more_examples)]
        target = self._target(example, state)
        return UnitPruning(
            model, calls, self._optimizers, self._held, self._copies, options, target
        )

    def _target(self, example: Any, state: Mapping[str, Any] | None) -> Target:
        if state is not None:
            self._require_ours(state)
            with _reading_state():
                return self._options.stored_target(state["method"]["target"])
        return self._options.target(self._analysed(example))

    def _analysed(self, example: Any) -> Analysis:
        if not isinstance(example, Analysis):
            if any(map(parallel.is_sharded, self._parameters.values())):
                raise PrunusError(
                    "A sharded model cannot be analysed. Call prunus.analyze(model, example) "
                    "before sharding, and pass its result in place of the example."
                )
            with open_session(
                self._model, example, self._options.more_examples, trains=True
            ) as session:
                example = session.analyze()
        require_same_model(self._model, example.structure)
        analysis: Analysis = example
        return analysis

    def _require_resizable(self) -> None:
        if any(map(parallel.is_sharded, self._parameters.values())):
            raise PrunusError(
                "A sharded model cannot shrink. Prune before sharding, or train with shrink=False "
                "and apply pruner.plan to the gathered weights."
            )
        require_supported(self._model)
        for optimizer in self._optimizers:
            optimizers.require_sliceable(optimizer)

    def _require_ours(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise PrunusError(
                "This is not the state_dict() of a GradualPruner, or it is from a newer prunus."
            )
        goal = self._options.describe()
        if state.get("goal") != goal:
            raise PrunusError(
                f"The state was saved with {state.get('goal')}, and this pruner has {goal}. "
                "Resume with the same goal."
            )

    def _hold(self, masks: Mapping[str, Tensor]) -> None:
        ranks = parallel.ranks_of(self._model)
        device = next(self._model.parameters()).device
        self._held.set({name: ranks.first(mask, device) for name, mask in masks.items()})

    def _take_ticket(self) -> None:
        rewind_to = self._options.rewind_to
        is_due = rewind_to is not None and self.steps >= rewind_to and not self.done
        if is_due and self._ticket is None:
            self._ticket = Ticket(self._model, self._optimizers)
            saved = self._model.state_dict(keep_vars=True)
            self._ticket.take(name for name in named_tensors(self._model) if name in saved)

    @torch.no_grad()
    def _look(self, optimizer: Optimizer) -> None:
        """Use the gradients that the optimizer is about to apply."""
        options, method = self._options, self._method
        observes = options.importance == "movement" or (
            options.importance in FROM_GRADIENTS
            and self._schedule.progress(self.steps + TAYLOR_STEPS) > self._progress
        )
        if method is None or self.done or not (observes or options.regularizer):
            return
        scale = optimizers.gradient_scale(optimizer)
        if scale is None:
            return
        stepped = set(map(id, optimizers.parameters_of(optimizer)))
        gradients: dict[str, Tensor] = {
            name: parameter.grad
            for name, parameter in self._parameters.items()
            if id(parameter) in stepped and parameter.grad is not None
            if not parameter.grad.is_sparse
        }
        if observes:
            method.observe(gradients, scale)
        if options.regularizer and isinstance(method, UnitPruning):
            method.scores.add_penalty(options.regularizer, gradients, options.strength * scale)


@contextmanager
def _reading_state() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise PrunusError(f"The state is damaged or of another model: {error!r}") from error
