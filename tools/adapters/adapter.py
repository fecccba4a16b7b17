"""What the adapters share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar
from unittest.mock import patch

from torch import Tensor

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.foreign.reorder import Orders
from tapgate.refsets.source import DeclaredPrecision, Producer
from tapgate.refsets.steps import Step
from tapgate.tools.adapters.modules import MODULE_TAPS, ModuleTap
from tapgate.tools.dump.catalog import tap_of
from tapgate.tools.dump.engine import Progress

Emit = Callable[[str, Callable[[], Tensor]], None]  # takes a tap's name, and calls the function if it wants it
Before = Callable[[Sequence[Any], Mapping[str, Any]], None]  # takes a call's positional and keyword arguments
After = Callable[[Any], None]  # takes its result


class Adapter(ABC):
    """A loaded model of one framework: how to run it, and how to see its taps."""

    name: ClassVar[str]
    rolls_back: ClassVar[bool]
    orders: ClassVar[Orders]

    def __init__(self, network: Any, spec: Spec) -> None:
        self.network, self.spec = network, spec
        self.modules = _decoder_modules(network, spec)
        self.layer, self.rows = 0, 0  # of the layer that is running
        self._emit: Emit = lambda name, read: None
        self._undo = ExitStack()

    @staticmethod
    @abstractmethod
    def load(model: ModelFile, device: str, dtype: str | None, progress: Progress) -> Any:
        """The framework's model of a checkpoint. No code from the checkpoint runs."""

    @abstractmethod
    def declare(self) -> tuple[Producer, DeclaredPrecision]: ...

    @abstractmethod
    def new_cache(self) -> Any: ...

    @abstractmethod
    def run(self, step: Step, cache: Any) -> None:
        """Run a step, and then drop the rows that it does not keep."""

    @abstractmethod
    def to_torch(self, array: Any) -> Tensor:
        """A copy on the host."""

    @abstractmethod
    def watch(self, module: Any, before: Before | None = None, after: After | None = None) -> Callable[[], None]:
        """Call back around each call of a module. Returns the function that ends this."""

    @abstractmethod
    def hook_inner_ops(self) -> None:
        """Hook what no module of the shared table shows."""

    @contextmanager
    def hooks(self, emit: Emit) -> Iterator[None]:
        """Until the block ends, every pass of the model emits its taps."""
        self._emit = emit
        with self._undo:
            self._hook_modules()
            self.hook_inner_ops()
            yield

    def tap(self, op: str, array: Any, part: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        """Emit an op's tap, if the running layer or the model has one. `array` is in the framework's type and order."""
        if not (name := tap_of(self.spec, op, self.layer)):
            return

        def read() -> Tensor:
            return self.orders.reordered(part(self.to_torch(array)), name, self.rows, self.spec)

        self._emit(name, read)

    def hook(self, module: Any, before: Before | None = None, after: After | None = None) -> None:
        self._undo.callback(self.watch(module, before, after))

    def in_layers(self, path: str) -> list[Any]:
        """The module at this path, of each layer that has one."""
        paths = (f"layers.{layer}.{path}" for layer in range(self.spec.layers))
        return [self.modules[full] for full in paths if full in self.modules]

    def wrap_function(self, path: str, name: str, wrapper: Callable[..., Any]) -> None:
        """Have the modules at `path` call `wrapper(function, ...)` in place of a function beside their class."""
        classes = {base for module in self.in_layers(path) for base in type(module).__mro__}
        for source in {sys.modules.get(base.__module__) for base in classes}:
            if function := getattr(source, name, None):
                self._undo.enter_context(patch.object(source, name, partial(wrapper, function)))

    def tap_logits(self, logits: Any) -> None:
        self.tap("result_output", logits)

    def _hook_modules(self) -> None:
        taps = MODULE_TAPS[self.spec.architecture]
        for layer in range(self.spec.layers):
            module = self.modules[f"layers.{layer}"]
            self.hook(module, partial(self._enter, layer), partial(self._returned, ModuleTap("", "l_out")))
        found = [(tap, module) for tap in taps.layer for module in self.in_layers(tap.path)]
        found += [(tap, self.modules[tap.path]) for tap in taps.decoder if tap.path in self.modules]
        for tap, module in found:
            if tap.argument is None:
                self.hook(module, after=partial(self._returned, tap))
            else:
                self.hook(module, before=partial(self._given, tap))

    def _enter(self, layer: int, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        sequences, self.rows, _ = (*arguments, *keywords.values())[0].shape
        self.layer = layer
        if sequences != 1:
            raise BadInput(f"this pass holds {sequences} sequences, and an adapter records one at a time")

    def _returned(self, tap: ModuleTap, result: Any) -> None:
        self.tap(tap.op, result[0] if isinstance(result, tuple) else result, lambda whole: tap.part(whole, self.spec))

    def _given(self, tap: ModuleTap, arguments: Sequence[Any], _: Mapping[str, Any]) -> None:
        if tap.argument is not None and tap.argument < len(arguments):
            self._returned(tap, arguments[tap.argument])


def _decoder_modules(network: Any, spec: Spec) -> dict[str, Any]:
    """The text decoder's modules by their paths in it, however deep in the network it lies."""
    named = dict(network.named_modules())
    for prefix in (name.removesuffix("embed_tokens") for name in named if name.endswith("embed_tokens")):
        found = {name.removeprefix(prefix): module for name, module in named.items() if name.startswith(prefix)}
        layers = sum(name.removeprefix("layers.").isdigit() for name in found)
        if layers:
            if layers != spec.layers:
                raise BadInput(f"the loaded model has {layers} layers, and the model's files have {spec.layers}")
            return found
    raise BadInput(f"{type(network).__name__} has no decoder with the modules embed_tokens and layers")
