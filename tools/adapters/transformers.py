"""transformers. It does not load the MTP layer."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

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
from tapgate.tools.dump.catalog import all_taps, tap_of
from tapgate.tools.dump.engine import Progress, logit_rows


class _Conv(NamedTuple):
    """A causal conv inside a module, and its taps' ops."""

    path: str
    slot: int  # among the conv states of the layer's cache
    output: str
    window_in: str
    window_out: str


_CONVS = (
    _Conv("linear_attn", 0, "conv_output_silu", "conv_states", "conv_state_last"),
    _Conv("ple", 1, "ple_conv_out", "ple_conv_states", "ple_conv_state_last"),
)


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
    orders = Orders(value_heads="grouped", state="kv")

    def __init__(self, network: Any, spec: Spec) -> None:
        super().__init__(network, spec)
        self._cache: Any = None  # of the running pass
        self._running_conv = _CONVS[0]
        self._start = 0  # the pass's first position
        self._rotated: list[Tensor] = []  # by the running indexer: its queries, then its pooled keys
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
        self.hook(self.modules["layers.0"], self._before_pass)
        for conv in _CONVS:
            for module in self.in_layers(conv.path):
                self.hook(module, partial(self._before_conv, conv), lambda _: self._tap_window(outgoing=True))
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            self.wrap_function("linear_attn", name, self._conv)
        for mixer in self.in_layers("linear_attn"):
            self.hook(mixer, self._before_delta, self._after_delta)
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            self.wrap_function("linear_attn", name, self._delta_rule)
        self.wrap_function("self_attn", "apply_rotary_pos_emb", self._rope)
        self.wrap_function("self_attn", "select_compression_indices", self._select_blocks)
        if (head := self.network.get_output_embeddings()) is not None:
            self.hook(head, after=self.tap_logits)

    def _before_pass(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self._cache = next((value for value in (*arguments, *keywords.values()) if isinstance(value, Cache)), None)
        self._start = 0 if self._cache is None else int(self._cache.get_seq_length())

    def _before_conv(self, conv: _Conv, *_: Any) -> None:
        self._running_conv = conv
        self._tap_window(outgoing=False)

    def _tap_window(self, outgoing: bool) -> None:
        """The cache holds a conv's inputs channels first. It may hold more than the window, or at the start fewer."""
        conv = self._running_conv
        op = conv.window_out if outgoing else conv.window_in
        if self._cache is not None and (inputs := self._cache.layers[self.layer].conv_states[conv.slot]) is not None:
            rows, _ = all_taps(self.spec, "trunk")[str(tap_of(self.spec, op, self.layer))]
            self.tap(op, torch.nn.functional.pad(inputs[0], (rows, 0))[:, -rows:].T)

    def _conv(self, conv: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        result = conv(*arguments, **keywords)
        self.tap(self._running_conv.output, result[..., -self.rows :].transpose(1, 2))
        return result

    def _before_delta(self, *_: Any) -> None:
        self._parts.clear()
        self._tap_state("state_predelta")

    def _after_delta(self, _: Tensor) -> None:
        for op, parts in self._parts.items():
            self.tap(op, torch.cat(parts, 1))
        self._tap_state("new_state")

    def _tap_state(self, op: str) -> None:
        if self._cache is not None and (state := self._cache.layers[self.layer].recurrent_states[0]) is not None:
            self.tap(op, state)

    def _delta_rule(self, rule: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        for keyword, op in (("g", "gate"), ("beta", "beta_sigmoid")):
            if keyword in keywords:
                self._parts[op].append(keywords[keyword])
        return rule(*arguments, **keywords)

    def _rope(self, rope: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Attention rotates its queries and keys in one call, and an indexer in two."""
        result = rope(*arguments, **keywords)
        if isinstance(result, Tensor):
            self._rotated = [*self._rotated[-1:], result]
        else:
            for op, rotated in zip(("Qcur", "Kcur"), result, strict=True):
                self.tap(op, rotated.transpose(1, 2))
        return result

    def _select_blocks(self, select: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        """It gives the positions of the chosen blocks' keys, or -1, and then those of the incomplete tail."""
        positions, block = select(*arguments, **keywords), self.spec.key_block(self.layer)
        queries, pooled = self._rotated
        keys = pooled.new_zeros(self.rows, pooled.shape[-1])
        completing = keys[(-1 - self._start) % block :: block]
        completing[:] = pooled[0, : len(completing), 0]
        self.tap("indexer_q", queries)
        self.tap("indexer_pool_k_new", keys)
        self.tap("indexer_top_k", positions[..., : 1 - block : block] // block)
        return positions
