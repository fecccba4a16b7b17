"""Reading the folder that `tapgate.refsets.vllm_worker` writes: `rank0/pass00000.pt`, and so on."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.engines.slots import Dump, PackedBatch, passes_of
from tapgate.refsets.source import DeclaredPrecision, Info, Producer
from tapgate.refsets.store.containers import load_pt, tensors_in
from tapgate.refsets.store.jsonfile import get, get_list

_PASS = re.compile(r"rank([0-9]+)/pass([0-9]+)\.pt")


def pass_path(folder: Path, rank: int, index: int) -> Path:
    return folder / f"rank{rank}" / f"pass{index:05}.pt"


def pass_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("rank*/pass*.pt") if _PASS.fullmatch(f"{file.parent.name}/{file.name}")]


def read_passes(files: list[Path]) -> Dump:
    folder, ranks = files[0].parents[1], defaultdict(set)
    for file in files:
        ranks[int(file.parent.name.removeprefix("rank"))].add(int(file.stem.removeprefix("pass")))
    engine = get(_load(pass_path(folder, 0, 0)), "engine", dict, {})
    size, count = get(engine, "ranks", int, 1), max(map(len, ranks.values()))
    if size != len(ranks):
        raise TapSetError(f"the engine ran on {size} ranks, and there are folders for {len(ranks)}")
    notices = []
    if count > 1 and min(map(len, ranks.values())) == count - 1:  # vLLM returns when its first rank has finished
        count -= 1
        notices.append(f"pass {count}, the last, was not judged: not every rank had saved it")
    batches = [_batch([pass_path(folder, rank, index) for rank in range(size)]) for index in range(count)]
    producer = Producer("vLLM", get(engine, "version", str, ""), get(engine, "device", str, ""))
    precision = DeclaredPrecision(state=get(engine, "state", str), kv=get(engine, "kv", str))
    return Dump("vllm", Info(None, producer, precision, "shifted"), passes_of(batches), notices)


def _load(path: Path) -> dict[str, Any]:
    saved = load_pt(path)
    if not isinstance(saved, dict) or not isinstance(saved.get("arrays"), dict):
        raise TapSetError(f"{path} was not written by tapgate's vLLM worker")
    return saved


def _batch(paths: list[Path]) -> PackedBatch:
    saved = [_load(path) for path in paths]
    first, prompts = saved[0], get(saved[0], "prompts", dict, {})
    return PackedBatch(
        name=paths[0].name,
        graph=get(first, "graph", str, "trunk"),
        shards=[tensors_in(path, of_rank["arrays"]) for path, of_rank in zip(paths, saved, strict=True)],
        tokens=get_list(first, "tokens", int) or (),
        positions=get_list(first, "positions", int) or (),
        lengths=get_list(first, "lengths", int) or (),
        requests=get_list(first, "requests", str) or (),
        prompts={request: get_list(prompts, request, int) or () for request in prompts},
        logit_rows=get_list(first, "logit_rows", int),
    )
