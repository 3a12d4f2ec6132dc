"""What prunus asks of a model library."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries.files import Location
from prunus.tracing.tape import ancestors
from prunus.tracing.trace import trace

Recipe = dict[str, Any]
"""JSON from which a library builds a model. It may come from a file, so it is never trusted."""


@dataclass
class Preprocessing:
    """How a model's raw data becomes its arguments. What the model lacks is None.

    Args:
        tokenizer: The object that turns its text into tokens.
        texts: Makes a batch from texts, and the most tokens that each may have.
        pairs: Whether the model reads two texts at once. ``texts`` then gets pairs of them.
        prompts: Makes batches for a network that is called many times for each text, as a
            denoiser is.
        images: Makes a batch from RGB images of Pillow.
        audio: Makes a batch from clips, as arrays of samples.
        sampling_rate: The samples a second that ``audio`` takes.
        labels: The number of each class, by its name.
    """

    tokenizer: Any = None
    texts: Callable[[list[Any], int], Inputs] | None = None
    pairs: bool = False
    prompts: Callable[[list[str]], list[Inputs]] | None = None
    images: Callable[[list[Any]], Inputs] | None = None
    audio: Callable[[list[Any]], Inputs] | None = None
    sampling_rate: int = 0
    labels: dict[str, int] = field(default_factory=dict)
    """Class names, in lower case, and their indices."""


class Library:
    """What prunus knows about a model library. Subclass it, and override what you know.

    The methods of this class are the answers for a model of no known library.
    """

    name = "torch"
    """The package that defines the library's classes."""
    config_attribute = ""
    """Where a model keeps the settings in its recipe's ``config``, if it has such a thing."""
    index_file = ""
    """The file that marks a folder of several ``parts``, if the library has such folders."""
    network_names: tuple[str, ...] = ()
    """The parts that may be the ``network``."""

    def owns(self, model: nn.Module) -> bool:
        """Whether this module is one of the library's models."""
        return False

    def network(self, holder: Any) -> nn.Module | None:
        """The module to compress, if this is an object of the library that holds one."""
        return None

    def follow_cut(self, model: nn.Module) -> None:
        """Any model was cut. Mend what the library would now get wrong about it."""

    def averages(self, model: nn.Module) -> list[Any]:
        """The moving averages that the library's trainer keeps of any model."""
        return []

    def recipe(self, model: nn.Module) -> Recipe | None:
        """How to build this model as it now describes itself, if the library can."""
        return None

    def recipe_from_config(self, config: dict[str, Any]) -> Recipe | None:
        """The recipe in a ``config.json``, if this library wrote it."""
        return None

    def implied_settings(self, config: dict[str, Any]) -> dict[tuple[str | int, ...], int]:
        """Fields that the config lacks and a model may read, with the values it would assume."""
        return {}

    def build(self, recipe: Recipe) -> Any:
        """A model with fresh weights. This downloads nothing and runs only the library's code."""
        raise NotImplementedError

    def pretrained(
        self, recipe: Recipe, location: Location | None, dtype: torch.dtype | None
    ) -> Any:
        """A model with all of its weights loaded, in this dtype or else their own."""
        raise NotImplementedError

    def example(self, model: Any) -> Inputs | None:
        """Arguments that the network should accept, if it says enough about itself."""
        return None

    def preprocessing(self, model: Any) -> Preprocessing:
        """For a model, or for the object that holds it."""
        return Preprocessing()

    def use_tokenizer(self, model: Any, tokenizer: Any) -> None:
        """From now on, this tokenizer is the model's, for reading texts and for saving."""

    def came_from(self, model: Any, location: Location) -> None:
        """Note where the files that go with this model are."""

    def write_companions(self, model: Any, folder: Path) -> None:
        """Write the tokenizer and its like."""

    def write_plain(self, model: Any, folder: Path) -> bool:
        """Write the files that the library loads without prunus. False if it has no such form."""
        return False

    def read_plain(self, recipe: Recipe, weights: dict[str, Tensor]) -> Any:
        """The model that the library makes of the files that ``write_plain`` wrote."""
        raise NotImplementedError

    def parts(self, holder: Any) -> dict[str, nn.Module]:
        """The models that are saved each by itself, by subfolder. None for a single model."""
        return {}

    def write_rest(self, holder: Any, folder: Path) -> None:
        """Write all but the ``parts``, which are in the folder already."""
        raise NotImplementedError

    def part_names(self, location: Location) -> list[str]:
        """The subfolders of the ``parts``, in a folder with the ``index_file``."""
        raise NotImplementedError

    def assemble(self, location: Location, parts: dict[str, nn.Module]) -> Any:
        """The library's object, from the loaded ``parts`` and the rest of the folder."""
        raise NotImplementedError

    def fill_rest(self, holder: Any, location: Location) -> None:
        """Give an existing object the weights that ``write_rest`` wrote."""


class Configured(Library):
    """A library whose models are each built from a public class and a config."""

    base_class = ""

    def owns(self, model: nn.Module) -> bool:
        return isinstance(model, getattr(require(self.name), self.base_class))

    def kept_in_float32(self, model: Any, dtype: torch.dtype) -> list[str]:
        """Patterns for the names of the weights that the library does not load in this dtype."""
        raise NotImplementedError

    def is_stock(self, model: nn.Module) -> bool:
        return self.exported(type(model).__name__) is type(model)

    def model_class(self, recipe: Recipe) -> Any:
        if (cls := self.exported(recipe["class"])) is None:
            raise PrunusError(
                f"{self.name} has no model class {recipe['class']!r}, and prunus runs no code that "
                f"comes with a model. Upgrade {self.name}, or build the model yourself."
            )
        if recipe["config"].get("quantization_config"):
            raise PrunusError("This model's weights are quantised. Use the unquantised model.")
        return cls

    def exported(self, name: Any) -> Any:
        """The library's public model class of this name, or None."""
        library = require(self.name)
        cls = getattr(library, name, None) if isinstance(name, str) and name[:1].isupper() else None
        is_model = isinstance(cls, type) and issubclass(cls, getattr(library, self.base_class))
        return cls if is_model else None


def check_complete(
    model: nn.Module, info: dict[str, Any], source: object, library: Library
) -> None:
    """``from_pretrained`` fills what it does not find with fresh values, and only logs that."""
    missing = sorted(info["missing_keys"])
    if not missing:
        return
    problem = f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}."
    # Published checkpoints leave out vectors that only training uses, such as a mask token, and
    # layers whose result is thrown away, such as an encoder's pooler.
    matrices = {name for name, x in model.state_dict().items() if name in missing and x.dim() > 1}
    if matrices and not matrices <= _without_effect(model, library.example(model)):
        raise PrunusError(f"{problem} Check that config.json belongs to these weights.")
    warnings.warn(f"{problem} They have fresh values.", stacklevel=2)


def _without_effect(model: nn.Module, example: Inputs | None) -> set[str]:
    """The weights that the model runs, but on which no output depends."""
    if example is None:
        return set()
    try:
        tape = trace(model, [example])
    except PrunusError:
        return set()
    results = [value for run in tape.runs for value in run.outputs + run.read_out]
    needed = {value.weight for node in ancestors(results) for value in node.inputs}
    return {name for name in tape.weights if name not in needed}


@contextmanager
def explaining(problem: str, advice: str = "") -> Iterator[None]:
    """Libraries raise whatever they like on files and data that are off."""
    try:
        yield
    except PrunusError:
        raise
    except Exception as error:
        raise PrunusError(f"{problem}: {type(error).__name__}: {error}{advice}") from error
