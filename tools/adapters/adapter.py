"""What the adapters share. mlx-lm names its modules as transformers does, so one table serves both."""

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
from tapgate.tools.dump.engine import Progress

Emit = Callable[[str, Callable[[], Tensor]], None]  # takes a tap's name, and calls the function if it wants it
Before = Callable[[Sequence[Any], Mapping[str, Any]], None]  # takes a call's positional and keyword arguments
After = Callable[[Any], None]  # takes its result

# In each layer, the tap that a module returns...
_OUTPUTS = {
    "input_layernorm": "attn_norm",
    "linear_attn.in_proj_qkv": "linear_attn_qkv_mixed",
    "linear_attn.in_proj_z": "z",
    "linear_attn.in_proj_b": "beta",
    "linear_attn.in_proj_a": "alpha",
    "linear_attn.norm": "final_output",
    "linear_attn.out_proj": "linear_attn_out",
    "self_attn.q_proj": "Qcur_full",
    "self_attn.k_proj": "Kcur_proj",
    "self_attn.v_proj": "Vcur",
    "self_attn.q_norm": "Qcur_normed",
    "self_attn.k_norm": "Kcur_normed",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "attn_post_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate": "ffn_moe_logits",
    "mlp.experts": "ffn_moe_out",  # transformers only
    "mlp.switch_mlp": "ffn_moe_down",  # mlx-lm only
    "mlp.shared_expert.gate_proj": "ffn_gate",
    "mlp.shared_expert.up_proj": "ffn_up",
    "mlp.shared_expert": "ffn_shexp",
    "mlp.shared_expert_gate": "shared_expert_gate",
    "mlp": "ffn_out",
}
# ...and the taps that it is given, by argument.
_INPUTS = {
    "linear_attn.norm": {0: "attn_output"},
    "self_attn.o_proj": {0: "attn_gated"},
    "post_attention_layernorm": {0: "attn_residual"},
    "mlp.down_proj": {0: "ffn_swiglu"},
    "mlp.experts": {1: "ffn_moe_topk", 2: "ffn_moe_weights_norm"},
    "mlp.switch_mlp": {1: "ffn_moe_topk"},
    "mlp.shared_expert.down_proj": {0: "ffn_swiglu"},
}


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

    def tap(self, stem: str, array: Any) -> None:
        """Emit a tap of the running layer, given in the framework's own type and order."""
        name = f"{stem}-{self.layer}"

        def read() -> Tensor:
            rows_first = self.orders.rows_first(self.to_torch(array), name, self.spec)
            return self.orders.reordered(rows_first, name, self.rows, self.spec)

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

    def _hook_modules(self) -> None:
        for layer in range(self.spec.layers):
            self.hook(self.modules[f"layers.{layer}"], partial(self._enter, layer), partial(self._returned, "l_out"))
        for path, stem in _OUTPUTS.items():
            for module in self.in_layers(path):
                self.hook(module, after=partial(self._returned, stem))
        for path, stems in _INPUTS.items():
            for module in self.in_layers(path):
                self.hook(module, before=partial(self._given, stems))
        self.hook(self.modules["embed_tokens"], after=partial(self._outside_layers, "model.input_embed"))
        self.hook(self.modules["norm"], after=partial(self._outside_layers, "h_nextn"))

    def tap_logits(self, logits: Any) -> None:
        self._outside_layers("result_output", logits)

    def _enter(self, layer: int, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        sequences, self.rows, _ = (*arguments, *keywords.values())[0].shape
        self.layer = layer
        if sequences != 1:
            raise BadInput(f"this pass holds {sequences} sequences, and an adapter records one at a time")

    def _returned(self, stem: str, result: Any) -> None:
        self.tap(stem, result[0] if isinstance(result, tuple) else result)

    def _given(self, stems: Mapping[int, str], arguments: Sequence[Any], _: Mapping[str, Any]) -> None:
        for index, argument in enumerate(arguments):
            if index in stems:
                self.tap(stems[index], argument)

    def _outside_layers(self, name: str, array: Any) -> None:
        self._emit(name, lambda: self.to_torch(array))


def _decoder_modules(network: Any, spec: Spec) -> dict[str, Any]:
    """The text decoder's modules by their paths in it, however deep in the network it lies."""
    named = dict(network.named_modules())
    for prefix in (name.removesuffix("embed_tokens") for name in named if name.endswith("embed_tokens")):
        found = {name.removeprefix(prefix): module for name, module in named.items() if name.startswith(prefix)}
        layers = sum(name.removeprefix("layers.").isdigit() for name in found)
        if "norm" in found and layers:
            if layers != spec.layers:
                raise BadInput(f"the loaded model has {layers} layers, and the model's files have {spec.layers}")
            return found
    raise BadInput(f"{type(network).__name__} has no decoder with the modules embed_tokens, layers and norm")
