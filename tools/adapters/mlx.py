"""mlx-lm. It does not load the MTP layer, and cannot roll a recurrent state back."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_map_with_path
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_config, load_model
from torch import Tensor

from tapgate.model.errors import Absent, BadInput
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.foreign.reorder import Orders
from tapgate.refsets.source import DeclaredPrecision, Producer
from tapgate.refsets.steps import Step
from tapgate.tools.adapters.adapter import Adapter, After, Before
from tapgate.tools.dump.engine import Progress, cuda_index

_DTYPES = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}


class _SwitchLinearInF32(SwitchLinear):
    def __call__(self, x: mx.array, *arguments: Any, **keywords: Any) -> mx.array:
        return super().__call__(x.astype(mx.float32), *arguments, **keywords).astype(x.dtype)


def _select_device(device: str) -> None:
    if (index := cuda_index(device)) is not None:
        if not mx.cuda.is_available() or index >= mx.device_count(mx.gpu):
            raise Absent(f"no GPU {device}: this build of MLX does not see it")
        mx.set_default_device(mx.Device(mx.gpu, index))
    elif device == "cpu":
        mx.set_default_device(mx.cpu)


def load_checkpoint(path: Path) -> tuple[Any, dict[str, Any]]:
    """The network and its configuration. No code from the checkpoint is run."""
    try:
        # mlx-lm runs a text-only checkpoint, but knows it only by the multimodal model's type.
        model_type = load_config(path)["model_type"].removesuffix("_text")
        return load_model(path, model_config={"model_type": model_type, "model_file": None})
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise BadInput(f"mlx-lm cannot load {path}: {str(error)[:400]}") from None


def _cast(network: Any, dtype: mx.Dtype) -> None:
    """As mlx-lm's converter casts: the model says which of its floats keep their type."""

    def cast(path: str, values: mx.array) -> mx.array:
        floating = mx.issubdtype(values.dtype, mx.floating)
        return values.astype(dtype) if floating and network.cast_predicate(path) else values

    network.update(tree_map_with_path(cast, network.parameters()))


class MlxAdapter(Adapter):
    name = "mlx-lm"
    rolls_back = False
    orders = Orders(value_heads="grouped")

    def __init__(self, network: Any, spec: Spec) -> None:
        super().__init__(network, spec)
        self._layer_cache: Any = None  # of the running delta layer
        self._unrotated: list[str] = []  # an attention layer calls its RoPE module on queries, then on keys

    @staticmethod
    def load(model: ModelFile, device: str, dtype: str | None, progress: Progress) -> Any:
        _select_device(device)
        network, _ = load_checkpoint(model.path)
        if dtype:
            _cast(network, _DTYPES[dtype])
        experts = [module for module in network.modules() if type(module) is SwitchLinear]
        if mx.default_device() == mx.cpu and any(module.weight.dtype != mx.float32 for module in experts):
            progress("MLX's CPU backend has no 16-bit matmul for routed experts: they run in f32, and are then rounded")
            for module in experts:
                object.__setattr__(module, "__class__", _SwitchLinearInF32)
        return network

    def declare(self) -> tuple[Producer, DeclaredPrecision]:
        embedded = self.modules["embed_tokens"](mx.array([0]))  # the table itself may be quantized
        dtype = next(name for name, known in _DTYPES.items() if known == embedded.dtype)
        build = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in ("mlx-lm", "mlx"))
        backend = "cpu" if mx.default_device() == mx.cpu else "metal" if mx.metal.is_available() else "cuda"
        return Producer(self.name, build, backend), DeclaredPrecision(dtype, state="f32", kv=dtype)

    def new_cache(self) -> Any:
        return self.network.make_cache()

    def run(self, step: Step, cache: Any) -> None:
        mx.eval(self.network(mx.array([step.tokens]), cache=cache), [layer.state for layer in cache])

    def to_torch(self, array: mx.array) -> Tensor:
        """numpy has no bf16, and torch has few ops on the unsigned integers that hold the chosen experts."""
        wide = mx.float32 if mx.issubdtype(array.dtype, mx.floating) else mx.int32
        return torch.from_numpy(np.array(array.astype(wide)))

    def watch(self, module: Any, before: Before | None = None, after: After | None = None) -> Callable[[], None]:
        """MLX's modules have no hooks, so the module is given a subclass of its own."""
        original = type(module)

        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if before:
                before(arguments, keywords)
            result = original.__call__(self, *arguments, **keywords)
            if after:
                after(result)
            return result

        object.__setattr__(module, "__class__", type(original.__name__, (original,), {"__call__": call}))
        return lambda: object.__setattr__(module, "__class__", original)

    def hook_inner_ops(self) -> None:
        for mixer in self.in_layers("linear_attn"):
            self.hook(mixer, self._before_delta, self._after_delta)
        for conv in self.in_layers("linear_attn.conv1d"):
            self.hook(conv, self._before_conv, lambda result: self.tap("conv_output_raw", result))
        self.wrap_function("linear_attn", "gated_delta_update", self._delta_rule)
        for mixer in self.in_layers("self_attn"):
            self.hook(mixer, before=self._before_attention)
        for rope in {id(rope): rope for rope in self.in_layers("self_attn.rope")}.values():
            self.hook(rope, after=self._after_rope)
        self.hook(self.network, after=self.tap_logits)

    def _before_delta(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self._layer_cache = arguments[2] if len(arguments) > 2 else keywords.get("cache")
        if self._layer_cache is not None and self._layer_cache[1] is not None:
            self.tap("state_predelta", self._layer_cache[1])

    def _after_delta(self, _: mx.array) -> None:
        if self._layer_cache is not None:
            self.tap("conv_state_last", self._layer_cache[0])
            self.tap("new_state", self._layer_cache[1])

    def _before_conv(self, arguments: Sequence[Any], _: Mapping[str, Any]) -> None:
        self.tap("conv_states", arguments[0][:, : -self.rows])

    def _delta_rule(self, rule: Callable[..., Any], q: mx.array, k: mx.array, *arguments: Any, **keywords: Any) -> Any:
        unscaled = q.astype(mx.float32) * self.spec.delta_dim**0.5  # q already has the readout's scale
        self.tap("q_conv_predelta", unscaled)
        self.tap("k_conv_predelta", k)
        return rule(q, k, *arguments, **keywords)

    def _before_attention(self, *_: Any) -> None:
        self._unrotated = ["Qcur", "Kcur"]

    def _after_rope(self, rotated: mx.array) -> None:
        self.tap(self._unrotated.pop(0), rotated.swapaxes(1, 2))
