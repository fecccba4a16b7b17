"""`tapgate generate`: decode text, with or without the draft."""

from functools import partial
from typing import Any

import click

from tapgate.model.device import select_device
from tapgate.model.engine.config import DEFAULT_DEPTH, MAX_DEPTH, EngineConfig, choose_depth
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.generate.auto_depth import AutoDepth
from tapgate.model.generate.sampling_params import resolve
from tapgate.model.memory.available import memory_cap
from tapgate.model.memory.placement import MemoryBudget, place
from tapgate.model.text.chat import apply_template
from tapgate.model.text.prompts import check_prompt
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice, print_json
from tapgate.tools.cli.prompt import prompt_options, read_prompts


class Depth(click.ParamType):
    """A fixed depth, or None for `auto`."""

    name = "depth"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | None:
        return None if value == "auto" else int(click.IntRange(0, MAX_DEPTH).convert(value, param, ctx))


@click.command(
    "generate",
    help=f"""Decode text. The draft is on whenever the file has one, at the quickest depth up to {DEFAULT_DEPTH}.

    Repeat -p, -f or --tokens for several prompts; --parallel of them share each pass. A sampling setting comes from
    its flag, else from the file's general.sampling, else it is off. A seed gives the same tokens at any --mtp.
    """,
)
@options.model_options
@prompt_options
@click.option("--chat", is_flag=True, help="Wrap each prompt in the file's chat template.")
@click.option(
    "-n", "--n-predict", "limit", default=128, show_default=True, help="Most new tokens; -1 fills the context."
)
@click.option("--ignore-eos", is_flag=True, help="Go on past the end of text.")
@click.option("--mtp", "depth", type=Depth(), metavar="D|auto", help="Draft depth; 0 is plain decode.  [default: auto]")
@options.ctx_option
@options.parallel_option
@click.option("--temp", "temperature", type=float, help="Temperature; 0 is greedy.")
@click.option("--top-k", type=int, help="Keep the k likeliest tokens; 0 is off.")
@click.option("--top-p", type=float, help="Keep the likeliest tokens that hold this share; 1 is off.")
@click.option("--min-p", type=float, help="Keep tokens at least this share as likely as the best; 0 is off.")
@click.option("--repeat-penalty", type=float, help="Divide the logits of recent tokens; 1 is off.")
@click.option("--frequency-penalty", type=float, help="Subtract this for each recent use of a token.")
@click.option("--presence-penalty", type=float, help="Subtract this from every recent token.")
@click.option("--repeat-last-n", type=int, help="Tokens that count as recent; -1 is all.  [default: 64]")
@click.option("-s", "--seed", type=int, help="Seed of the draws.  [default: a fresh one, printed]")
@options.placement_options
@options.device_option
@options.json_option
def command(
    model: ModelFile,
    texts: tuple[str, ...],
    files: tuple[str, ...],
    token_lists: tuple[str, ...],
    chat: bool,
    limit: int,
    ignore_eos: bool,
    depth: int | None,
    ctx: int | None,
    parallel: int | None,
    gpu_memory: int | None,
    host_memory: int | None,
    n_cpu_moe: int | None,
    expert_cache: bool,
    device: str,
    as_json: bool,
    **flags: Any,
) -> None:
    if limit < 1 and limit != -1:
        raise BadInput(f"-n must be 1 or more, or -1 to fill the context, not {limit}")
    if chat and token_lists:
        raise BadInput("--chat wraps text, and --tokens gives none: use -p or -f")
    auto = AutoDepth(DEFAULT_DEPTH) if depth is None and model.spec.has_draft else None
    depth, draft_off = choose_depth(model, depth)
    settings = resolve(flags | ({"seed": None} if flags["seed"] == -1 else {}), model.metadata)
    tokenizer = Tokenizer(model.metadata)
    template = partial(apply_template, model.metadata, tokenizer) if chat else None
    prompts = read_prompts(model, texts, files, token_lists, tokenizer=tokenizer, template=template)
    if ctx is None:
        ctx = min(max(EngineConfig.ctx, max(map(len, prompts)) + max(limit, 0) + depth), model.spec.context)
    for prompt in prompts:
        check_prompt(prompt, model.spec.vocab, ctx)

    chosen = select_device(device)
    placed = place(
        model,
        EngineConfig(ctx=ctx, slots=parallel or 1, depth=depth),
        MemoryBudget(gpu_memory, host_memory, n_cpu_moe, expert_cache),
        chosen,
    )
    lines = [f"device: {chosen.description}", *model.notices, placed.notice, f"sampling: {settings.describe()}"]
    if placed.config.n_cpu_moe and chosen.is_gpu and not expert_cache:
        lines.append("placement: --expert-cache would keep recently used experts on the GPU, and pin more host memory")
    if ctx > model.spec.context:
        lines.append(f"-c {ctx} is past the {model.spec.context} positions that the model declares")
    lines += [f"sampling: {key} is in the file, and is not applied" for key in settings.ignored]
    draft_on = f"draft: on, depth {depth}" + " at most, chosen for each pass" * bool(auto)
    lines.append(f"draft: off, because {draft_off}" if draft_off else draft_on)
    for line in filter(None, lines):
        notice(line)

    from tapgate.model.engine.engine import Engine
    from tapgate.tools.cli.stream_text import Printer, TextJob, decode

    stop = () if ignore_eos else tokenizer.stop_tokens
    job = TextJob(prompts, settings.sampling, None if limit == -1 else limit, stop, auto)
    with memory_cap(gpu_memory, chosen):
        engine = Engine(model, placed.config, chosen)
        try:
            result = decode(engine, job, None if as_json else Printer(tokenizer), warm_up=chosen.is_gpu)
        finally:
            engine.close()
    if auto:
        notice(f"passes of depth 0 to {depth}: {', '.join(map(str, auto.passes_by_depth))}")
    for line in result.closing_lines():
        notice(line)
    if as_json:
        sampling = {
            name: {"value": value, "source": settings.sources[name]} for name, value in vars(job.sampling).items()
        }
        about = {"device": chosen.description, "depth": depth, "draft_off": draft_off, "sampling": sampling}
        print_json(result.document(tokenizer) | about | {"passes_by_depth": auto and auto.passes_by_depth})
