"""Records the modules of a running vLLM engine, for `tapgate compare`. It runs inside each of vLLM's workers.

llm = LLM(checkpoint, enforce_eager=True, worker_extension_cls="tapgate.refsets.vllm_worker.TapWorker")
llm.collective_rpc("record_taps", args=("taps",))
llm.generate(prompts)
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.engines.vllm import pass_path
from tapgate.refsets.foreign.name_map import NameMap, Names, read_name_map

Observer = Callable[[Any], None]

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "fp8": "fp8", "fp8_e4m3": "fp8"}


class TapWorker:
    """vLLM mixes this class into its worker."""

    def record_taps(self: Any, folder: str, names: Names = "vllm") -> None:
        """From now on, save each pass in `folder`: the inputs and outputs of modules that the name map keeps."""
        config, parallel = self.vllm_config, self.vllm_config.parallel_config
        if not config.model_config.enforce_eager:
            raise TapSetError("hooks do not run in a compiled model or a CUDA graph: start vLLM with enforce_eager")
        if parallel.world_size != parallel.tensor_parallel_size or parallel.data_parallel_size > 1:
            raise TapSetError("only tensor parallelism can be recorded")
        if pass_path(Path(folder), self.rank, 0).exists():
            raise TapSetError(f"{folder} already holds a recording: name another folder")
        _WorkerRecorder(self.model_runner, Path(folder), self.rank, _engine(self), read_name_map(names)).attach()


def _engine(worker: Any) -> dict[str, Any]:
    """What the engine is, and what it rounds its state and cache to."""
    config, cache = worker.vllm_config, worker.vllm_config.cache_config
    activations = str(config.model_config.dtype).removeprefix("torch.")
    state = next((t for t in (cache.mamba_ssm_cache_dtype, cache.mamba_cache_dtype) if t != "auto"), activations)
    return {
        "version": getattr(sys.modules.get("vllm"), "__version__", ""),
        "device": worker.device.type,
        "ranks": config.parallel_config.tensor_parallel_size,
        "state": _TYPES.get(state),
        "kv": _TYPES.get(activations if cache.cache_dtype == "auto" else cache.cache_dtype),
    }


class _WorkerRecorder:
    """Its hooks keep it alive. A pass is saved when the next one starts, or when the runner has sampled."""

    def __init__(self, runner: Any, folder: Path, rank: int, engine: dict[str, Any], names: NameMap) -> None:
        self._runner, self._folder, self._rank, self._engine, self._names = runner, folder, rank, engine, names
        self._saved = 0  # passes so far
        self._pass: dict[str, Any] = {}  # the open one
        self._embedded: tuple[Tensor, Tensor] | None = None  # the last ids that were embedded, and the result
        self._normed: Tensor | None = None  # the open pass's rows after the final norm
        self._scheduled: Any = None
        self._batch: Any = None  # of the V2 runner, which builds each anew
        self._draft_passes = 0  # since the trunk's

    def attach(self) -> None:
        runner = self._runner
        self._hook(runner.get_model(), "trunk")
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        if isinstance(draft := getattr(drafter, "model", None), Module):
            self._hook(draft, "draft")
        _around(runner, "execute_model", before=lambda scheduled: setattr(self, "_scheduled", scheduled))
        _around(runner, "sample_tokens", after=lambda _: self._save())
        if hasattr(runner, "prepare_inputs"):
            _around(runner, "prepare_inputs", after=lambda batch: setattr(self, "_batch", batch))

    def _hook(self, model: Module, graph: str) -> None:
        """vLLM calls a whole model's `forward` directly, so a pass is seen to start at its first module."""
        modules = {f"draft.{name}" if graph == "draft" else name: module for name, module in model.named_modules()}
        body = next((name for name in modules if f"{name}.layers.0.input_layernorm" in modules), None)
        if body is None:
            raise TapSetError(f"the {graph} has no module layers.0.input_layernorm: it is not a Qwen3.5 model")
        first = modules.get(f"{body}.pre_fc_norm_embedding", modules[f"{body}.layers.0"])
        first.register_forward_pre_hook(lambda *_: self._begin(graph, f"{body}.embed_tokens.output"))
        modules.pop(f"{body}.embed_tokens").register_forward_hook(self._on_embedding)
        modules[f"{body}.layers.0"].register_forward_pre_hook(self._on_first_layer, with_kwargs=True)
        modules[f"{body}.norm"].register_forward_hook(self._on_final_norm)
        for name, module in modules.items():
            if name.endswith("logits_processor"):
                module.register_forward_pre_hook(self._on_head)
            module.register_forward_pre_hook(lambda _, inputs, name=name: self._keep_inputs(name, inputs))
            module.register_forward_hook(lambda _, __, output, name=name: self._keep(f"{name}.output", output))

    def _on_embedding(self, _module: Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """A multimodal model is given embeddings, so only this module sees the tokens."""
        self._embedded = _copied(inputs[0]), _copied(output)

    def _begin(self, graph: str, embedding: str) -> None:
        self._save()
        if self._embedded is None:
            raise TapSetError("a pass started without tokens: only text prompts can be recorded")
        self._draft_passes = self._draft_passes + 1 if graph == "draft" else 0
        requests, lengths = self._sequences()
        self._pass = {
            "engine": self._engine,
            "graph": graph,
            "requests": requests,
            "lengths": [1] * len(requests) if self._draft_passes > 1 else lengths,
            "prompts": {new.req_id: list(new.prompt_token_ids) for new in self._scheduled.scheduled_new_reqs},
            "tokens": self._embedded[0].tolist(),
            "arrays": {},
        }
        self._keep(embedding, self._embedded[1])

    def _sequences(self) -> tuple[list[str], list[int]]:
        if self._batch is not None:
            return list(self._batch.req_ids), [int(rows) for rows in self._batch.num_scheduled_tokens]
        requests = list(self._runner.input_batch.req_ids)
        return requests, [int(self._scheduled.num_scheduled_tokens[request]) for request in requests]

    def _on_first_layer(self, _module: Module, _inputs: Any, keywords: dict[str, Any]) -> None:
        self._pass["positions"] = torch.atleast_2d(keywords["positions"])[0].tolist()  # text has three equal rows

    def _on_final_norm(self, _module: Module, _inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        self._normed = _copied(output[0])

    def _on_head(self, _module: Module, inputs: tuple[Any, Tensor]) -> None:
        """The head is given some of the pass's rows. They are found by their bits."""
        if self._pass and "logit_rows" not in self._pass and self._normed is not None:
            given = {_bits(row): index for index, row in enumerate(_copied(inputs[1]))}
            self._pass["logit_rows"] = [given.get(_bits(row), -1) for row in self._normed]

    def _keep_inputs(self, module: str, inputs: tuple[Any, ...]) -> None:
        for index, value in enumerate(inputs):
            self._keep(f"{module}.inputs.{index}", value)

    def _keep(self, name: str, value: Any) -> None:
        tensors = [item for item in (value if isinstance(value, tuple | list) else [value]) if isinstance(item, Tensor)]
        for index, tensor in enumerate(tensors):
            key = name if len(tensors) == 1 else f"{name}.{index}"
            if self._pass and key not in self._pass["arrays"] and self._names.keeps(key):
                self._pass["arrays"][key] = _copied(tensor)

    def _save(self) -> None:
        if self._pass:
            path = pass_path(self._folder, self._rank, self._saved)
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self._pass, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
            self._pass, self._saved = {}, self._saved + 1


def _around(owner: Any, method: str, before: Observer | None = None, after: Observer | None = None) -> None:
    """Show a method's first argument to `before`, and its result to `after`."""
    original = getattr(owner, method)

    def observed(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(args[0])
        result = original(*args, **kwargs)
        if after:
            after(result)
        return result

    setattr(owner, method, observed)


def _copied(tensor: Tensor) -> Tensor:
    """vLLM's ops write into their inputs, and use their buffers again."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _bits(row: Tensor) -> bytes:
    return row.view(torch.uint8).numpy().tobytes()
