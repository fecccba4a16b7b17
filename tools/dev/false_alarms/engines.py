"""The right engines. Each takes a case's steps, and gives its taps with a line that says how it was set up."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tapgate.gates.oracle.arithmetic.rounded import Rounding
from tapgate.gates.oracle.error.precision import Precision, usual_kv
from tapgate.gates.oracle.forward import Oracle, Variant
from tapgate.model.file import ModelFile
from tapgate.refsets.source import KV_PRECISIONS, DeclaredPrecision, Info, TapSource
from tapgate.tools.adapters import record
from tapgate.tools.adapters.engine import adapter_named
from tapgate.tools.dev.false_alarms.cases import SeededCase
from tapgate.tools.dump.dumper import record_script
from tapgate.tools.dump.llama.runtime import LlamaCpp
from tapgate.tools.dump.script import Greedy, script_for

_ACTIVATIONS = ("bf16", "bf16", "ggml", "ggml", "f16", "f32")
_OPS = ((), (), (), (("ffn_moe_*", "bf16"),), (("*qkv_mixed", "f16"), ("gate", "f32"), ("attn_pregate", "f16")))


@dataclass(frozen=True)
class Setup:
    """Where the engines run."""

    device: str = "cpu"
    llama: Path | None = None  # a build of llama.cpp; None is llama-cpp-python's


def emulated(model: ModelFile, case: SeededCase, setup: Setup) -> tuple[TapSource, str]:
    """The oracle, really rounding to a precision that the seed draws."""
    rng = random.Random(f"emulated {case.seed}")
    activations = rng.choice(_ACTIVATIONS)
    precision = Precision(
        activations,
        state=rng.choice(("f32", "f32", "f32", "f16", "bf16")),
        kv=rng.choice(KV_PRECISIONS) if rng.random() < 0.5 else usual_kv(activations),
        accumulation="f16" if activations == "f16" and rng.random() < 0.5 else None,
        ops=rng.choice(_OPS),
    )
    planned = Greedy(case.prompt, model.spec.has_draft, case.chunk).steps
    text = case.prompt * (1 + max(step.positions[-1] for step in planned))
    steps = [replace(step, tokens=text[step.start : step.start + step.rows]) for step in planned]
    taps = _oracle(model).run(steps, variant=Variant(Rounding(precision, case.seed)))
    taps.taps = [
        {name: tap.float() if tap.is_floating_point() else tap for name, tap in own.items()} for own in taps.taps
    ]
    declared = DeclaredPrecision(activations, precision.state, precision.kv, precision.accumulation, precision.ops)
    taps.info = Info(precision=declared)
    return taps, str(precision)


def llama_cpp(model: ModelFile, case: SeededCase, setup: Setup, flash_attention: bool = False) -> tuple[TapSource, str]:
    engine = LlamaCpp(setup.llama, setup.device, flash_attention=flash_attention, threads=1)
    script = script_for(engine, model.spec, case.prompt, case.chunk)
    taps = record_script(model, script, engine)
    return taps, f"{taps.info.producer.build} on {taps.info.producer.backend}"


def python_engine(model: ModelFile, case: SeededCase, setup: Setup, framework: str) -> tuple[TapSource, str]:
    dtype = random.Random(f"dtype {case.seed}").choice(("bf16", "bf16", "f16", "f32"))
    taps = record(_network(framework, model, setup.device, dtype), model, case.prompt, case.chunk)
    return taps, f"{dtype} on {taps.info.producer.backend}"


@cache
def _oracle(model: ModelFile) -> Oracle:
    return Oracle(model)


@cache
def _network(framework: str, model: ModelFile, device: str, dtype: str) -> Any:
    return adapter_named(framework).load(model, device, dtype, lambda line: None)


ENGINES: dict[str, Callable[[ModelFile, SeededCase, Setup], tuple[TapSource, str]]] = {
    "emulated": emulated,
    "llama.cpp": llama_cpp,
    "llama.cpp-fa": partial(llama_cpp, flash_attention=True),
    "transformers": partial(python_engine, framework="transformers"),
    "mlx": partial(python_engine, framework="mlx"),
    "mlx-4bit": partial(python_engine, framework="mlx"),
}
READ_CHECKPOINTS = ("transformers", "mlx", "mlx-4bit")
OURS = "tapgate"  # our own engine, which the `taps` gate holds to the oracle and to llama.cpp
