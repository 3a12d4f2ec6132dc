"""``ModelPruning``, with the arguments and override points of Lightning's own."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from prunus.lightning.base import Misconfiguration, PrunerCallback, configuring
from prunus.lightning.companions import TrainerCopies
from prunus.lightning.methods import MethodName, TorchPruneMethod
from prunus.masks.formats import take_torch_masks, tensor_names
from prunus.training.callbacks import warn_unfinished
from prunus.training.parallel import full, placed_like, ranks_of, reshard
from prunus.training.pruner import GradualPruner
from prunus.training.rewinding import Ticket

Targets = Sequence[tuple[nn.Module, str]]

# Below Lightning's logger, so that its handler and level apply.
log = logging.getLogger("lightning.pytorch.callbacks.pruning")


class _Holder(GradualPruner):
    """A pruner whose masks and ticket come from outside."""

    def held(self) -> dict[str, Tensor]:
        return self._held.get()

    def copied(self) -> set[nn.Module]:
        return {module for copy in self._copies.inside() for module in copy.modules()}

    def hold(self, masks: Mapping[str, Tensor]) -> None:
        self._hold({**self.held(), **masks})

    def mark(self, names: list[str]) -> None:
        self._ticket = Ticket(self._model, self._optimizers)
        self._ticket.take(names)

    def rewind(self, instead: Mapping[str, Tensor]) -> None:
        if self._ticket is None:
            raise Misconfiguration("Rewinding needs use_lottery_ticket_hypothesis from the start.")
        self._ticket.restore_weights({**self._ticket.values, **instead})
        self._ticket.restore_optimizers()
        self._held.apply()
        self._copies.restart(self._ticket.values)


class ModelPruning(PrunerCallback):
    """Masks weights after each epoch. Every argument means what it does in Lightning's callback.

    Args:
        pruning_fn: A method of ``torch.nn.utils.prune``, or a subclass of ``BasePruningMethod``.
        parameters_to_prune: Pairs of a module and a parameter's name. By default, all.
        parameter_names: Which of "weight" and "bias" that default covers.
        use_global_unstructured: Rank the weights of all the parameters together.
        amount: The share or count to mask, or a function from the epoch to it. It is taken from
            what is left, so 0.5 gives 50%, 75% and 87.5% zeros.
        apply_pruning: Whether to prune, or a function from the epoch to that.
        make_pruning_permanent: False leaves ``_orig`` and ``_mask`` tensors when ``fit`` returns.
        use_lottery_ticket_hypothesis: Whether the weights go back to their first values after
            pruning, or a function from the epoch to that.
        resample_parameters: Draw new weights in place of those first values.
        pruning_dim: The dimension along which a structured method masks.
        pruning_norm: The norm by which "ln_structured" ranks.
        verbose: 1 logs the whole sparsity, and 2 that of each parameter too.
        prune_on_train_epoch_end: False prunes after each validation instead.
    """

    PARAMETER_NAMES = ("weight", "bias")
    pruner: _Holder | None = None

    def __init__(
        self,
        pruning_fn: MethodName | Callable[..., Any],
        parameters_to_prune: Targets = (),
        parameter_names: Sequence[str] | None = None,
        use_global_unstructured: bool = True,
        amount: float | Callable[[int], float | None] = 0.5,
        apply_pruning: bool | Callable[[int], bool] = True,
        make_pruning_permanent: bool = True,
        use_lottery_ticket_hypothesis: bool | Callable[[int], bool] = True,
        resample_parameters: bool = False,
        pruning_dim: int | None = None,
        pruning_norm: float | None = None,
        verbose: Literal[0, 1, 2] = 0,
        prune_on_train_epoch_end: bool = True,
    ) -> None:
        with configuring():
            self._method = TorchPruneMethod.of(
                pruning_fn, use_global_unstructured, pruning_dim, pruning_norm
            )
        self._parameter_names = parameter_names or self.PARAMETER_NAMES
        if not set(self._parameter_names) <= set(self.PARAMETER_NAMES):
            raise Misconfiguration(
                f"parameter_names is a list out of {self.PARAMETER_NAMES}, not {parameter_names!r}."
            )
        if not callable(amount):
            _require_amount(amount)
        if verbose not in (0, 1, 2):
            raise Misconfiguration(f"verbose must be 0, 1 or 2, not {verbose!r}.")
        _require_pairs(parameters_to_prune)
        self.pruning_fn, self.amount, self._verbose = self._method.kind, amount, verbose
        self._given = self._parameters_to_prune = parameters_to_prune
        self._apply_pruning, self._make_pruning_permanent = apply_pruning, make_pruning_permanent
        self._use_lottery_ticket_hypothesis = use_lottery_ticket_hypothesis
        self._resample_parameters = resample_parameters
        self._prune_on_train_epoch_end = prune_on_train_epoch_end
        self._module: Any = None
        self._loaded: dict[str, Any] | None = None
        self._found: dict[str, Tensor] = {}
        self._seed = 0
        self._pruned_at: list[int] = []

    @staticmethod
    def sanitize_parameters_to_prune(
        pl_module: nn.Module, parameters_to_prune: Targets = (), parameter_names: Sequence[str] = ()
    ) -> Targets:
        """By default, each parameter with such a word in its name, as ``weight_hh_l0`` has.

        Args:
            pl_module: The model in training.
            parameters_to_prune: Pairs of a module and a parameter's name, to be checked.
            parameter_names: The words to look for if there are no such pairs.
        """
        if not parameters_to_prune:
            return [
                (module, key)
                for word in parameter_names or ModelPruning.PARAMETER_NAMES
                for module in pl_module.modules()
                for key, parameter in module.named_parameters(recurse=False)
                if word in key.split("_") and parameter.is_floating_point()
            ]
        _require_pairs(parameters_to_prune)
        modules = set(pl_module.modules())
        for module, key in parameters_to_prune:
            if module not in modules or module._parameters.get(key) is None:
                raise Misconfiguration(
                    f"parameters_to_prune names {key!r} of a {type(module).__name__}, which is not "
                    "a parameter of this model."
                )
        return parameters_to_prune

    def filter_parameters_to_prune(self, parameters_to_prune: Targets = ()) -> Targets:
        """Override this to choose among the parameters.

        Args:
            parameters_to_prune: Pairs of a module and a parameter's name.
        """
        return parameters_to_prune

    def apply_pruning(self, amount: float) -> None:
        """Mask more of the parameters.

        Args:
            amount: A share of the weights that are left, or a count.
        """
        _require_amount(amount)
        pruner, weights = self._running(), self._weights()
        before = pruner.held()
        with configuring(), self._own_randomness():
            masks = self._method.masks({k: full(w) for k, w in weights.items()}, before, amount)
        pruner.hold(masks)
        self._outdate_scores(self._module.trainer, withdraw=True)
        if self._verbose and self._module.global_rank == 0:
            _describe(self._method.kind.__name__, before, masks, self._verbose == 2)

    def apply_lottery_ticket_hypothesis(self) -> None:
        """Rewind the weights that are left, and their optimizer state."""
        self._running().rewind(self._resampled() if self._resample_parameters else {})

    def make_pruning_permanent(self, module: nn.Module) -> None:
        """Fold in the masks of ``torch.nn.utils.prune``. Those held here are already zeros.

        Args:
            module: The model in training.
        """
        take_torch_masks(module)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        is_renamed = not self._make_pruning_permanent or prune.is_pruned(pl_module)
        if stage == "fit" and self._spawns(trainer) and is_renamed:
            raise Misconfiguration(
                "Spawned or forked processes cannot hand weights back under the masks of "
                "torch.nn.utils.prune. Use strategy='ddp', or make_pruning_permanent=True and a "
                "model without such masks."
            )
        if stage == "fit" or not self._make_pruning_permanent:
            self._found = take_torch_masks(pl_module)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        state = self.state_dict() if self._module is pl_module or self._loaded else None
        self._module, self._loaded = pl_module, state
        reshard(pl_module)
        optimizers, copies = list(trainer.optimizers), TrainerCopies(trainer)
        with configuring():
            self.pruner = _Holder(pl_module, optimizer=optimizers, masks={}, copies=copies)
        copied = self.pruner.copied()
        targets = self.sanitize_parameters_to_prune(pl_module, self._given, self._parameter_names)
        targets = self.filter_parameters_to_prune(
            [pair for pair in targets if pair[0] not in copied]
        )
        self._parameters_to_prune = [t for t in targets if self._method.fits(getattr(*t))]
        if not self._parameters_to_prune:
            raise Misconfiguration(
                "There is nothing to prune. Check parameters_to_prune and parameter_names, and "
                "that the weights have a dimension pruning_dim."
            )
        self.pruner.hold(self._found)
        if self._use_lottery_ticket_hypothesis:
            self.pruner.mark(list(self._weights()))
        self._seed, self._pruned_at, self._found = torch.initial_seed(), [], {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        state = self._loaded
        if state is None:
            return
        with configuring():
            self._running().load_state_dict(state["pruner"])
        self._seed, self._loaded = state["seed"], None
        self._scores_count = state.get("scores_count", False)
        self._pruned_at = state["pruned_at"] if trainer.global_step else []
        # A run that resumes after an epoch's last batch skips the end of that epoch.
        epoch, period = trainer.current_epoch, trainer.check_val_every_n_epoch
        validates = trainer.enable_validation and period and epoch % period == 0
        if state["epoch"] < epoch and (self._prune_on_train_epoch_end or validates):
            self._run_pruning(epoch - 1)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._prune_on_train_epoch_end:
            self._run_pruning(pl_module.current_epoch)
        self._log_figures(pl_module)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        is_fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_fitting and not self._prune_on_train_epoch_end:
            self._run_pruning(pl_module.current_epoch)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._make_pruning_permanent:
            self.make_pruning_permanent(pl_module)
        skipped = range(trainer.current_epoch, trainer.max_epochs or 0)
        if trainer.should_stop and any(map(self._amount_due, skipped)):
            warn_unfinished(self._running().figures)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self._make_pruning_permanent:
            return
        state = self.state_dict() if self._loaded or stage == "fit" else None
        masks = state["pruner"]["masks"] if state else self._found
        for name, mask in masks.items():
            path, _, key = name.rpartition(".")
            owner = pl_module.get_submodule(path)
            prune.custom_from_mask(owner, key, placed_like(mask, getattr(owner, key)))

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self.pruner is None:
            return self._loaded or {}
        return {
            "pruner": self.pruner.state_dict(),
            "epoch": self._module.current_epoch,
            "seed": self._seed,
            "pruned_at": self._pruned_at,
            "scores_count": self._scores_count,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def _amount_due(self, epoch: int) -> Any:
        is_due, amount = _at(epoch, self._apply_pruning), _at(epoch, self.amount)
        return amount if is_due else None

    def _run_pruning(self, current_epoch: int) -> None:
        # A resumed run may repeat the hook that came just before its checkpoint.
        moment = [current_epoch, self._module.global_step]
        amount = self._amount_due(current_epoch)
        if amount and moment != self._pruned_at:
            self._pruned_at = moment
            self.apply_pruning(amount)
            if _at(current_epoch, self._use_lottery_ticket_hypothesis):
                self.apply_lottery_ticket_hypothesis()

    def _running(self) -> _Holder:
        if self.pruner is None:
            raise Misconfiguration("This callback can prune only once trainer.fit has started.")
        reshard(self._module)
        return self.pruner

    def _weights(self) -> dict[str, Tensor]:
        """By name, and a tied one once."""
        names = tensor_names(self._module)
        tensors = (getattr(module, key) for module, key in self._parameters_to_prune)
        return {names[id(tensor)]: tensor for tensor in tensors}

    def _resampled(self) -> dict[str, Tensor]:
        names, wanted = tensor_names(self._module), self._weights()
        ranks = ranks_of(self._module)
        fresh: dict[str, Tensor] = {}
        with self._own_randomness():
            for module in dict.fromkeys(module for module, _ in self._parameters_to_prune):
                reset = getattr(module, "reset_parameters", None)
                if not callable(reset):
                    continue
                kept = {key: value.clone() for key, value in module.state_dict().items()}
                reset()
                own = (names[id(parameter)] for parameter in module.parameters(recurse=False))
                fresh |= {n: ranks.first(full(wanted[n]).clone()) for n in own if n in wanted}
                module.load_state_dict(kept)
        return fresh

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Checkpoints do not hold the global generator, so a resumed run would draw otherwise."""
        device = next(self._module.parameters()).device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(self._seed)
            self._seed = int(torch.randint(1 << 62, (), device="cpu"))
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(self._seed)
            yield


def _at(epoch: int, option: Any) -> Any:
    return option(epoch) if callable(option) else option


def _require_amount(amount: object) -> None:
    is_count = isinstance(amount, int) and amount >= 0
    if not (is_count or (isinstance(amount, float) and 0 <= amount <= 1)):
        raise Misconfiguration(
            "amount is a share from 0.0 to 1.0, a count, or a function of the epoch, "
            f"not {amount!r}."
        )


def _require_pairs(targets: object) -> None:
    def is_pair(item: object) -> bool:
        kinds = [nn.Module, str]
        return (
            isinstance(item, list | tuple) and len(item) == 2 and all(map(isinstance, item, kinds))
        )

    if targets and not (isinstance(targets, list | tuple) and all(map(is_pair, targets))):
        raise Misconfiguration("parameters_to_prune is a list of (module, parameter name) pairs.")


def _describe(
    method: str, before: Mapping[str, Tensor], after: Mapping[str, Tensor], each: bool
) -> None:
    def line(names: Sequence[str]) -> str:
        size = sum(after[name].numel() for name in names)
        zeros = (sum(int((~m[n]).sum()) for n in names if n in m) for m in (before, after))
        return " -> ".join(f"{count}/{size} ({count / size:.2%})" for count in zeros)

    log.info("%s has masked %s", method, line(list(after)))
    for name in after if each else ():
        log.info("  %s: %s", name, line([name]))
