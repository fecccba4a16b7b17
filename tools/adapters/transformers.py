"""Qwen3.5 in transformers. It does not load the MTP layer."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, LinearAttentionLayer

from tapgate.gates.oracle.error.precision import FLOATS
from tapgate.model.device import find_device
from tapgate.model.errors import Absent, BadInput
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.foreign.reorder import Orders
from tapgate.refsets.source import DeclaredPrecision, Producer
from tapgate.refsets.steps import Step
from tapgate.tools.adapters.adapter import Adapter, After, Before
from tapgate.tools.dump.engine import Progress, logit_rows


def _check_config(model: ModelFile) -> None:
    """Where transformers does not find the dimensions, it allocates a model of its default ones, of tens of GB."""
    config = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False, local_files_only=True)
    text, spec = config.get_text_config(), model.spec
    if (text.num_hidden_layers, text.hidden_size) != (spec.layers, spec.width):
        raise BadInput(
            f"transformers reads {model.path} as {text.num_hidden_layers} layers of width {text.hidden_size}, and it "
            f"has {spec.layers} of width {spec.width}: model_type {config.model_type} does not fit its config.json"
        )


class TransformersAdapter(Adapter):
    name = "transformers"
    # Earlier releases crop the conv window and the KV cache, but not the recurrent state.
    rolls_back = (
        "recurrent_states_to_keep" in inspect.signature(LinearAttentionLayer.activate_past_recording).parameters
    )
    orders = Orders(value_heads="grouped", state="kv", conv_window="channels-first")

    def __init__(self, network: Any, spec: Spec) -> None:
        super().__init__(network, spec)
        self._layer_cache: Any = None  # of the running delta layer
        self._parts: dict[str, list[Tensor]] = defaultdict(list)  # a pass may run the delta rule in several calls

    @staticmethod
    def load(model: ModelFile, device: str, dtype: str | None, progress: Progress) -> Any:
        if model.format == "mlx":
            raise BadInput(f"{model.path} is in MLX's format, which transformers does not load: use --engine mlx")
        chosen = find_device(device)
        try:
            _check_config(model)
            network = transformers.AutoModelForCausalLM.from_pretrained(
                model.path,
                dtype=FLOATS[dtype] if dtype else "auto",
                attn_implementation="sdpa",  # or config.json could name a kernel to download and run
                trust_remote_code=False,
                use_safetensors=True,
                local_files_only=True,
            )
        except ImportError as error:
            raise Absent(f"transformers cannot load {model.path}: {error}") from None
        except (OSError, RuntimeError, ValueError) as error:
            raise BadInput(f"transformers cannot load {model.path}: {error}") from None
        return network.to(chosen.name).eval()

    def declare(self) -> tuple[Producer, DeclaredPrecision]:
        table = self.modules["embed_tokens"].weight
        dtype = next((name for name, known in FLOATS.items() if known == table.dtype), "f32")
        build = f"transformers {transformers.__version__}, torch {torch.__version__}"
        return Producer(self.name, build, table.device.type), DeclaredPrecision(dtype, state="f32", kv=dtype)

    def new_cache(self) -> Any:
        return DynamicCache(config=self.network.config)

    @torch.no_grad()
    def run(self, step: Step, cache: Any) -> None:
        # Recording the past selects other code, so the steps before a slot's first rollback run without it.
        if rejected := step.rows - step.keep:
            cache.activate_past_recording(recurrent_states_to_keep=rejected)
        keyword = "cache" if "cache" in inspect.signature(self.network.forward).parameters else "past_key_values"
        tokens = torch.tensor([step.tokens], device=self.modules["embed_tokens"].weight.device)
        self.network(tokens, use_cache=True, logits_to_keep=logit_rows(step), **{keyword: cache})
        if any(getattr(layer, "record_past", False) for layer in cache.layers):
            cache.crop(-rejected)

    def to_torch(self, array: Tensor) -> Tensor:
        return array.detach().to("cpu", copy=True)

    def watch(self, module: Any, before: Before | None = None, after: After | None = None) -> Callable[[], None]:
        handles = []
        if before:
            handles.append(module.register_forward_pre_hook(lambda _, *given: before(*given), with_kwargs=True))
        if after:
            handles.append(module.register_forward_hook(lambda _module, _given, result: after(result)))

        def remove() -> None:
            for handle in handles:
                handle.remove()

        return remove

    def hook_inner_ops(self) -> None:
        for mixer in self.in_layers("linear_attn"):
            self.hook(mixer, self._before_delta, self._after_delta)
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            self.wrap_function("linear_attn", name, self._conv)
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            self.wrap_function("linear_attn", name, self._delta_rule)
        self.wrap_function("self_attn", "apply_rotary_pos_emb", self._rope)
        if (head := self.network.get_output_embeddings()) is not None:
            self.hook(head, after=self.tap_logits)

    def _before_delta(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        cache: Any = next((value for value in (*arguments, *keywords.values()) if isinstance(value, Cache)), None)
        self._layer_cache = None if cache is None else cache.layers[self.layer]
        self._parts.clear()
        self._tap_states("conv_states", "state_predelta")

    def _after_delta(self, _: Tensor) -> None:
        for stem, parts in self._parts.items():
            self.tap(stem, torch.cat(parts, 1))
        self._tap_states("conv_state_last", "new_state")

    def _tap_states(self, window_stem: str, state_stem: str) -> None:
        if self._layer_cache is None or self._layer_cache.recurrent_states[0] is None:
            return
        inputs, width = self._layer_cache.conv_states[0], self.spec.conv_width - 1
        self.tap(window_stem, torch.nn.functional.pad(inputs[..., -width:], (max(0, width - inputs.shape[-1]), 0)))
        self.tap(state_stem, self._layer_cache.recurrent_states[0])

    def _conv(self, conv: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        result = conv(*arguments, **keywords)
        self.tap("conv_output_silu", result[..., -self.rows :].transpose(1, 2))
        return result

    def _delta_rule(self, rule: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        for keyword, stem in (("g", "gate"), ("beta", "beta_sigmoid")):
            if keyword in keywords:
                self._parts[stem].append(keywords[keyword])
        return rule(*arguments, **keywords)

    def _rope(self, rope: Callable[..., tuple[Tensor, Tensor]], *arguments: Any, **keywords: Any) -> Any:
        queries, keys = rope(*arguments, **keywords)
        self.tap("Qcur", queries.transpose(1, 2))
        self.tap("Kcur", keys.transpose(1, 2))
        return queries, keys
