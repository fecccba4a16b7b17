"""`tapgate bench`."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from tapgate.gates.report.provenance import versions
from tapgate.gates.report.text import to_json
from tapgate.model.device import Device, select_device
from tapgate.model.engine.config import DEFAULT_DEPTH, MAX_DEPTH, choose_depth
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.memory.available import memory_cap
from tapgate.model.memory.placement import MemoryBudget
from tapgate.tools.bench.chart import render_chart
from tapgate.tools.bench.llama_cpp import LlamaPrograms
from tapgate.tools.bench.ratios import PROMPT, document
from tapgate.tools.bench.results import Results
from tapgate.tools.bench.tables import render_tables
from tapgate.tools.bench.workload import Workload
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice, print_json
from tapgate.tools.cli.output_files import prepare_target
from tapgate.tools.cli.prompt import prompt_options, read_prompts

AUTO = "auto"
GPU_DEFAULTS = {
    "contexts": (0, 4096, 8192, 16384, 32768, 65536),
    "depths": (1, 2, 3, 4, AUTO),
    "prefill": PROMPT,
    "slots": 4,
    "tokens": 128,
    "repeats": 5,
}
INTERPRETER_DEFAULTS = {"contexts": (0,), "depths": (2,), "prefill": 32, "slots": 1, "tokens": 4, "repeats": 1}
LLAMA_DEPTHS = (0, 2, 3)


class Counts(click.ParamType):
    """Whole numbers such as `0,4k,32k`, given back in ascending order."""

    name = "list"

    def __init__(self, most: int) -> None:
        self.most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        counts = set()
        for word in [] if value == "none" else value.split(","):
            match = re.fullmatch(r"([0-9]{1,9})([kK]?)", word.strip())
            if not match or (count := int(match[1]) * (1024 if match[2] else 1)) > self.most:
                self.fail(f"{word!r} is not a number from 0 to {self.most}: write a list like 0,2,3", param, ctx)
            counts.add(count)
        return tuple(sorted(counts))


class Depths(Counts):
    """These may include `auto`, which is given back last."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        words = [word.strip() for word in value.split(",")]
        if AUTO not in words:
            return super().convert(value, param, ctx)
        fixed = [str(DEFAULT_DEPTH) if word == AUTO else word for word in words]  # the deepest that it may choose
        return *super().convert(",".join(fixed), param, ctx), AUTO


CONTEXTS, DEPTHS = Counts(1 << 24), Counts(MAX_DEPTH)


@click.command("bench")
@options.model_options
@options.device_option
@click.option("-d", "--contexts", type=CONTEXTS, help="Context depths.  [default: 0,4k,8k,16k,32k,64k]")
@click.option(
    "--mtp", "depths", type=Depths(MAX_DEPTH), help="Draft depths besides plain; 0 for none.  [default: 1,2,3,4,auto]"
)
@click.option(
    "--prefill", type=click.IntRange(min=0), help="Prompt for the prefill ratios; 0 for none.  [default: 4096]"
)
@click.option("-np", "--parallel", "slots", type=click.IntRange(min=1), help="Slots decoded together.  [default: 4]")
@click.option("-n", "--n-gen", "tokens", type=click.IntRange(min=2), help="Tokens in each sample.  [default: 128]")
@click.option("-r", "--repetitions", "repeats", type=click.IntRange(min=1), help="Samples of each case.  [default: 5]")
@prompt_options
@options.placement_options
@click.option("--profile", is_flag=True, help="Also list each kernel's time beside its byte floor.")
@click.option("--types", is_flag=True, help="Time each type's decode matmul, in place of the model.")
@click.option("--llama", type=options.PATH, metavar="DIR", help="Also run DIR's llama-bench and llama-server.")
@click.option("--llama-contexts", type=CONTEXTS, help="Context depths for llama.cpp.  [default: as --contexts]")
@click.option("--llama-mtp", type=DEPTHS, help="One server start for each depth, or none.  [default: 0,2,3]")
@click.option("--chart", type=options.OUTPUT, metavar="FILE", help="Also write an SVG chart.")
@click.option("--save", type=options.OUTPUT, metavar="FILE", help="Also write the JSON document to a file.")
@options.json_option
def command(model: ModelFile, device: str, chart: Path | None, save: Path | None, as_json: bool, **flags: Any) -> None:
    """Measure decode and prefill speed, with the draft off and on.

    Prompts are random tokens unless given. The defaults shown are a GPU's; the interpreter gets a few tiny cases.
    """
    if flags["types"] and (flags["llama"] or flags["profile"] or chart):
        raise BadInput("--types times kernels alone: leave out --llama, --profile and --chart")
    if not flags["llama"] and (flags["llama_contexts"] is not None or flags["llama_mtp"] is not None):
        raise BadInput("--llama-contexts and --llama-mtp need --llama DIR")
    if chart and save and chart.resolve() == save.resolve():
        raise BadInput(f"--chart and --save both name {chart}")
    for path in filter(None, (chart, save)):
        prepare_target(path)
    chosen = select_device(device)
    work = _workload(model, chosen, flags)
    prompts = f"{len(work.texts)} given, cut or repeated to each length" if work.texts else "random tokens"
    results = Results("random weights" if flags["types"] else model.path.name, chosen.description, prompts)
    results.versions = versions()
    if not model.spec.has_draft:
        results.notices.append(f"the draft was not measured: {model.no_draft_reason}")

    def write() -> None:
        if save:
            save.write_text(to_json(document(results)) + "\n", encoding="utf-8")
        if chart:
            chart.write_text(render_chart(results), encoding="utf-8")

    whole = _measure(model, chosen, work, results, flags, write)
    write()
    click.echo(render_tables(results), err=as_json)
    if as_json:
        print_json(document(results))
    sys.exit(0 if whole else BadInput.exit_code)


def _workload(model: ModelFile, device: Device, flags: dict[str, Any]) -> Workload:
    """Defaults that the model cannot run are dropped. What the user asked for is run or refused."""
    defaults: dict[str, Any] = dict(GPU_DEFAULTS if device.is_gpu else INTERPRETER_DEFAULTS)
    defaults["contexts"] = tuple(context for context in defaults["contexts"] if context < model.spec.context)
    defaults["depths"] *= model.spec.has_draft
    cases = {name: default if flags[name] is None else flags[name] for name, default in defaults.items()}
    cases["auto"] = AUTO in cases["depths"]
    cases["depths"] = tuple(choose_depth(model, depth)[0] for depth in cases["depths"] if depth not in (0, AUTO))
    if not cases["contexts"] and not cases["prefill"]:
        raise BadInput("there is nothing to measure: give --contexts or --prefill")
    given = [flags[name] for name in ("texts", "files", "token_lists")]
    texts = tuple(map(tuple, read_prompts(model, *given))) if any(given) else ()
    return Workload(model.spec.vocab, **cases, texts=texts, profile=flags["profile"])


def _llama(model: ModelFile, device: Device, work: Workload, flags: dict[str, Any]) -> LlamaPrograms | None:
    if not flags["llama"]:
        return None
    contexts, depths = flags["llama_contexts"], flags["llama_mtp"]
    if depths is None:
        depths = LLAMA_DEPTHS if work.depths else (0,)
    choose_depth(model, max(depths, default=0))
    contexts = work.contexts if contexts is None else contexts
    return LlamaPrograms(flags["llama"], model.path, model.draft_path, device, contexts, depths)


def _measure(
    model: ModelFile, device: Device, work: Workload, results: Results, flags: dict[str, Any], write: Callable[[], None]
) -> bool:
    """Fill `results`, and `write` ours before llama.cpp starts. False if one of llama.cpp's programs failed."""
    from tapgate.tools.bench import gpu, suite
    from tapgate.tools.bench.type_rates import type_rates

    budget = MemoryBudget.of(SimpleNamespace(**flags))
    llama = _llama(model, device, work, flags)
    engines = {} if flags["types"] else suite.place_engines(model, work, budget, device)
    offloads = suite.llama_offloads(model, work, budget, device) if llama else []
    with memory_cap(budget.gpu, device):
        results.copy_bytes_per_s = gpu.copy_rate(device, budget.gpu)
        if flags["types"]:
            results.types = type_rates(device, work.repeats, notice)
        suite.measure(model, engines, device, work, results, notice)
    device.release()
    if llama is None:
        return True
    write()
    return llama.measure(work, offloads, results, notice)
