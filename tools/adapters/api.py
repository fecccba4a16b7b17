"""The adapters' public calls, for a model that is already loaded and may have been modified."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from tapgate.model.file import ModelFile, open_model
from tapgate.model.text.prompts import check_prompt
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.refsets.recorder import Recorder
from tapgate.refsets.source import Info
from tapgate.tools.adapters.engine import PythonEngine, adapter_named, framework_of
from tapgate.tools.dump.dumper import record_script
from tapgate.tools.dump.script import DEFAULT_PROMPT, VERDICT_TOKENS, script_for

ModelSource = str | os.PathLike[str] | ModelFile


def record(
    network: Any, model: ModelSource, prompt: str | Sequence[int] | None = None, chunk: int | None = None
) -> Recorder:
    """Run `network` through chunked prefill, decode and, if its framework can, a rollback, and return its taps.

    `network` is a transformers or mlx-lm model, and `model` the files that its weights came from:

        assert_taps(record(network, "checkpoint"), "checkpoint")
    """
    model = _opened(model)
    if prompt is None:
        prompt = Tokenizer(model.metadata).encode(DEFAULT_PROMPT)[:VERDICT_TOKENS]
    tokens = Tokenizer(model.metadata).encode(prompt) if isinstance(prompt, str) else [int(token) for token in prompt]
    check_prompt(tokens, model.spec.vocab, model.spec.context)
    engine = PythonEngine(framework_of(network), network=network)
    return record_script(model, script_for(engine, model.spec, tokens, chunk), engine)


@contextmanager
def hooked(network: Any, model: ModelSource) -> Iterator[Recorder]:
    """Hook `network` until the block ends, for passes that the caller runs, one sequence at a time.

    `model` is as in `record`. Each pass goes inside a step of the recorder:

        with hooked(network, "checkpoint") as recorder, recorder.step(tokens):
            network(tokens)
    """
    model = _opened(model)
    adapter = adapter_named(framework_of(network))(network, model.spec)
    recorder = Recorder()
    recorder.info = Info(model.identity(), *adapter.declare())

    def emit(name: str, read: Callable[[], Tensor]) -> None:
        recorder.tap(name, read())

    with adapter.hooks(emit):
        yield recorder


def _opened(model: ModelSource) -> ModelFile:
    return model if isinstance(model, ModelFile) else open_model(model)
