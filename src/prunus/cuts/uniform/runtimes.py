"""What each runtime asks of a model's widths. docs/runtimes.md says where its source says so."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from prunus.base.arguments import choice
from prunus.base.errors import PrunusError
from prunus.libraries.base import Recipe
from prunus.libraries.dense import dense_settings
from prunus.libraries.registry import configured_parts, library_of
from prunus.libraries.stock.recipes import recipes
from prunus.surgery import history

RuntimeName = Literal["llama.cpp", "vllm", "onnx"]

# These model types have loaders that read the size of a head. Most others derive it, as the hidden
# size over the number of heads, and then cannot load a model that lost heads.
LLAMA_LIKE = ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "granite")
GEMMAS = ("gemma", "gemma2", "gemma3_text")


@dataclass(frozen=True)
class Runtime:
    """One that builds the model from its config, so that all layers have the same widths."""

    name: str
    inputs: int
    """A matrix's inputs come in multiples of this."""
    outputs: int = 1
    block: int = 1
    """Better still, where the dense width is at least eight of these."""
    free_heads: tuple[str, ...] | None = None
    """The model types that may lose heads by themselves, if not all."""
    is_strict: bool = True
    """Otherwise, only widths that are wide and fit already must go on fitting."""

    def multiple(self, width: int, is_input: bool = True) -> int:
        """What a dense width may become a multiple of."""
        least = self.inputs if is_input else self.outputs
        if not self.is_strict and (width < 8 * least or width % least):
            return 1
        has_blocks = is_input and width % self.block == 0 and width >= 8 * self.block
        return max(least, self.block) if has_blocks else least

    def frees_heads(self, config: dict[str, Any]) -> bool:
        return self.free_heads is None or config.get("model_type") in self.free_heads


RUNTIMES = {
    "llama.cpp": Runtime("llama.cpp", 32, 1, 256, (*LLAMA_LIKE, *GEMMAS, "smollm3", "t5")),
    "vllm": Runtime("vllm", 128, 64, 1, (*LLAMA_LIKE, *GEMMAS)),
    "onnx": None,  # any width
}
# A language model with a plain checkpoint is likely to be quantised in blocks of 32.
LANGUAGE_MODELS = Runtime("block quantisation", 32, is_strict=False)


def runtime_for(target: str | None, model: nn.Module, round_to: int | None) -> Runtime | None:
    """None if the target asks for nothing. Raises if the model cannot be what it asks for."""
    if target is None:
        return None
    runtime = RUNTIMES[choice("The target", target, RUNTIMES)]
    if runtime is None:
        return None
    parts = list(configured_parts(model).values())
    library: Any = library_of(parts[0]) if len(parts) == 1 else None
    if library is None or library.name != "transformers" or not library.is_stock(parts[0]):
        raise PrunusError(
            f"{runtime.name} builds a model from its transformers config, and "
            f"{type(model).__name__} is no stock model of transformers. The target onnx takes any."
        )
    if round_to and round_to % runtime.inputs:
        raise PrunusError(
            f"{runtime.name} needs multiples of {runtime.inputs}, and round_to is {round_to}. "
            "Leave it out."
        )
    return runtime


def require_plain(model: nn.Module, runtime: str) -> Recipe:
    """How the model's library builds it as it is now."""
    _, plain = recipes(model, library_of(model), history(model))
    if plain is None:
        raise PrunusError(
            f"{runtime} builds a model from its config, which does not describe this one. "
            f"Prune for the target {runtime}, and drop only whole layers."
        )
    return plain


def require_heads(model: Any, name: str) -> None:
    """For a model that may have been pruned with no target."""
    runtime = RUNTIMES[name]
    assert runtime is not None
    with dense_settings(model, history(model)):
        dense = model.config.to_dict()
    now = model.config.to_dict()
    if not runtime.frees_heads(dense) and _attention_share(now) != _attention_share(dense):
        raise PrunusError(
            f"{name} derives the size of this architecture's heads from their number, so it "
            f"cannot load one that lost some. Prune for the target {name}."
        )


def _attention_share(config: dict[str, Any]) -> float:
    """The width of all heads over that of the stream."""
    if not config.get("head_dim") or not config.get("hidden_size"):
        return 1
    return float(config["head_dim"] * config.get("num_attention_heads", 1) / config["hidden_size"])
