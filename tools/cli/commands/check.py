"""`tapgate check`: from headers alone, can these models be judged, can they run, and can they draft?"""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import click

from tapgate.gates.report.text import printable
from tapgate.model.engine.runnable import runs_architecture
from tapgate.model.errors import BadInput
from tapgate.model.files.inspect import FileReport, inspect_model
from tapgate.model.memory.units import format_size
from tapgate.model.spec import Spec
from tapgate.tools.cli.console import print_json
from tapgate.tools.cli.options import PATH, json_option


def _dimensions(spec: Spec) -> Iterator[tuple[str, str]]:
    delta = sum(spec.recurrent)
    yield "layers", f"{spec.layers} ({delta} delta, {spec.layers - delta} attention), width {spec.width:,}"
    attention = f"{spec.heads} query and {spec.kv_heads} KV of {spec.head_dim}"
    yield "heads", f"{attention}; delta {spec.key_heads} key and {spec.value_heads} value of {spec.delta_dim}"
    if spec.streams:
        yield "residual", f"{spec.streams.count} streams, mixed at rank {spec.streams.rank}"
    if indexer := spec.indexer:
        blocks = f"in blocks of {block}" if (block := max(spec.key_blocks)) else "which no trunk layer uses"
        yield "indexer", f"{indexer.heads} heads of {indexer.dim}; a budget of {indexer.budget:,} keys, {blocks}"
    if ngram := spec.ngram:
        table = f"{ngram.heads} heads, {ngram.rows:,} rows of {ngram.dim}"
        yield "n-grams", f"up to {ngram.size} tokens, before layer {ngram.layer}; {table}"
    routed = f"{spec.experts} experts of {spec.expert_width:,}, top {spec.experts_used}; shared"
    yield "FFN", f"{routed if spec.experts else 'dense'} {spec.ffn_width:,}"
    yarn = f", YaRN {spec.yarn.factor:g}x from {spec.yarn.original_context:,}" if spec.yarn else ""
    yield "context", f"{spec.context:,}{yarn}"


def _facts(found: FileReport) -> Iterator[tuple[str, str]]:
    if found.bytes is not None:
        if found.format != "gguf":
            yield "format", "MLX checkpoint" if found.format == "mlx" else "Hugging Face checkpoint"
        yield "architecture", found.architecture or "not given"
        yield "size", format_size(found.bytes) + (f" in {found.shards} shards" if found.shards != 1 else "")
        if found.spec:
            yield from _dimensions(found.spec)
        types = (
            f"{name} x{counts['tensors']}" + (f" ({format_size(counts['bytes'])})" if counts["bytes"] else "")
            for name, counts in found.types.items()
        )
        yield "types", ", ".join(types) or "no tensors"
        tokenizer = "{model}, pre-tokenizer {pre}, {tokens:,} tokens"
        yield "tokenizer", tokenizer.format(**found.tokenizer) if found.tokenizer else "none"
        yield "chat template", "yes" if found.chat_template else "no"
    yield from (("notice", notice) for notice in found.notices)
    yield "can be judged", "yes" if found.can_judge else f"no: {found.judge_reason}"
    yield "can run", "yes" if found.can_run else f"no: {found.reason}"
    if found.spec:
        yield "can draft", "yes" if found.can_draft else f"no: {found.draft_reason}"


def _is_usable(found: FileReport) -> bool:
    if not found.can_judge:
        return found.can_draft  # a file for -md
    return found.can_run or found.format != "gguf" or not (found.spec and runs_architecture(found.spec))


@click.command("check")
@click.argument("files", nargs=-1, type=PATH, metavar="FILE...")
@click.option("-hf", "--hf-repo", "repos", multiple=True, metavar="REPO[:QUANT]", help="Download a file, and check it.")
@json_option
def command(files: tuple[Path, ...], repos: tuple[str, ...], as_json: bool) -> None:
    """Say from headers alone whether models can be judged, can run in our engine and can draft, or why not.

    FILE is a GGUF file or a checkpoint's folder. Exits 2 if a GGUF file can neither run nor draft. A checkpoint or a
    qwen4exp file, which our engine never runs, gives 2 only if it cannot be judged.
    """
    if repos:
        from tapgate.tools.cli.hf_download import download

        files += tuple(map(download, repos))
    if not files:
        raise BadInput("name at least one file: tapgate check FILE...")
    reports = [inspect_model(path) for path in files]
    if as_json:
        print_json({"files": [asdict(found) for found in reports]})
    else:
        for found in reports:
            click.echo(printable(str(found.path)))
            for label, text in _facts(found):
                click.echo(f"  {label:<14} {printable(text)}")
    sys.exit(0 if all(map(_is_usable, reports)) else BadInput.exit_code)
