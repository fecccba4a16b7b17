"""SGLang's two dump formats: a file for each pass, and the dumper's file for each tensor."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.engines.slots import Dump, PackedBatch, passes_of
from tapgate.refsets.source import Info, Producer
from tapgate.refsets.store.containers import Arrays, load_pt, open_arrays, token_ids

if TYPE_CHECKING:
    from torch import Tensor

_INFO = Info(producer=Producer("SGLang"), pairing="shifted")
_FIELDS = ("input_ids", "positions", "seq_lens")
_ONLY_TP = "only tensor parallelism can be read"

_RANK_FOLDER = re.compile(r"TP([0-9]+)_PP([0-9]+)_Rank[0-9]+_pid[0-9]+")
_PASS_FILE = re.compile(r"Pass([0-9]+)\.pt")
_DUMPER_FILE = re.compile(r"step=([0-9]+)___rank=([0-9]+)___dump_index=([0-9]+)___name=(.+?)(?:___[a-z_]+=.*)?\.pt")
_CHOSEN_EXPERTS = re.compile(r"(.*\.mlp\.topk(?:\.output)?)\.1")


def pass_files(folder: Path) -> list[Path]:
    """What `--debug-tensor-dump-output-folder` writes. With a draft, the trunk's passes are under `target`."""
    found = [file for place in ("", "TP*/", "target/TP*/") for file in folder.glob(f"{place}Pass*.pt")]
    return [f for f in found if _PASS_FILE.fullmatch(f.name) and _RANK_FOLDER.fullmatch(f.absolute().parent.name)]


def read_passes(files: list[Path]) -> Dump:
    ranks = _rank_folders(files)
    count = len({file.name for file in files})
    passes = [[open_arrays(rank / f"Pass{index:05}.pt") for rank in ranks] for index in range(count)]
    batches = []
    for index, shards in enumerate(passes):
        fields = {name: read for name in _FIELDS if (read := shards[0].get(f"model.forward_batch_info.{name}"))}
        if not fields:
            raise TapSetError(
                f"Pass{index:05}.pt has no tokens: SGLang leaves them out of this format for a checkpoint with a "
                "vision tower. Use its dumper, or list the files and their tokens in a manifest.json"
            )
        # A file is written when the trunk returns, so its logits come at the start of the next file.
        if index + 1 < count and (logits := passes[index + 1][0].get("logits_processor")):
            shards[0]["result_output"] = logits
        batches.append(_batch(f"Pass{index:05}.pt", shards, fields, None))
    notices = []
    if (ranks[0].parents[1] / "draft").is_dir() and ranks[0].parent.name == "target":
        notices.append("the draft's passes were not judged: this format does not say where they lie among the trunk's")
    return Dump("sglang", _INFO, passes_of([batch for batch in batches if batch.lengths]), notices)


def _rank_folders(files: list[Path]) -> list[Path]:
    ranks: dict[int, Path] = {}
    for folder in sorted({file.absolute().parent for file in files}):
        match = _RANK_FOLDER.fullmatch(folder.name)
        assert match
        if int(match[2]):
            raise TapSetError(f"{folder.name} is a later stage of a pipeline: {_ONLY_TP}")
        if (other := ranks.setdefault(int(match[1]), folder)) != folder:
            raise TapSetError(f"{other.name} and {folder.name} are of different runs: keep the folders of one")
    return _in_rank_order(ranks, len(ranks))


def _in_rank_order(ranks: Mapping[int, Any], size: int) -> list[Any]:
    if missing := next((rank + 1 for rank in range(size) if rank not in ranks), None):
        raise TapSetError(f"the files of rank {missing - 1} are missing")
    return [ranks[rank] for rank in range(size)]


def dumper_files(folder: Path) -> list[Path]:
    """What the dumper writes, in `DUMPER_DIR` or in the experiment's folder inside it."""
    found = [*folder.glob("step=*.pt")] or [*folder.glob("*/step=*.pt")]
    return [file for file in found if _DUMPER_FILE.fullmatch(file.name)]


def read_dumper(files: list[Path]) -> Dump:
    if len(runs := sorted({file.parent.name for file in files})) > 1:
        raise TapSetError(f"it holds {len(runs)} runs of the dumper: name one, such as {runs[-1]}")
    size, batches, requests = _tp_size(files[0]), [], _Requests()
    for step, ranks in sorted(_by_step_and_rank(files).items()):
        try:
            named = [_last_forward(dumped) for dumped in _in_rank_order(ranks, max(size, len(ranks)))]
        except TapSetError as error:
            raise TapSetError(f"step={step}: {error}") from None
        draft = any(name.startswith("non_intrusive__pre_fc_norm") for name in named[0])
        prefix = "draft." if draft else ""  # the draft's layer has the same module names as the trunk's first
        shards: list[Arrays] = [{prefix + name: partial(_value, file) for name, file in of.items()} for of in named]
        fields = {name: shards[0][prefix + name] for name in _FIELDS if name in named[0]}
        batches.append(_batch(f"step={step}", shards, fields, requests.of(named[0]), draft))
    if not any(name.startswith("non_intrusive__") for batch in batches for name in batch.shards[0]):
        notices = ["the dump has no module's output: set DUMPER_NON_INTRUSIVE_MODE=all"]
        return Dump("sglang", _INFO, passes_of([batch for batch in batches if batch.lengths]), notices)
    return Dump("sglang", _INFO, passes_of([batch for batch in batches if batch.lengths]))


def _by_step_and_rank(files: list[Path]) -> dict[int, dict[int, dict[int, tuple[str, Path]]]]:
    found: dict[int, dict[int, dict[int, tuple[str, Path]]]] = defaultdict(lambda: defaultdict(dict))
    for file in files:
        match = _DUMPER_FILE.fullmatch(file.name)
        assert match
        step, rank, index = map(int, match.groups()[:3])
        if found[step][rank].setdefault(index, (match[4], file))[1] != file:
            raise TapSetError("it holds files of several runs: set DUMPER_CLEANUP_PREVIOUS=1, or a new DUMPER_EXP_NAME")
    return found


def _last_forward(dumped: Mapping[int, tuple[str, Path]]) -> dict[str, Path]:
    """A step's files by name. Warm-up passes come before the real one, which starts with input_ids and seq_lens."""
    start = max((index - 1 for index, (name, _) in dumped.items() if name == "seq_lens"), default=0)
    return dict(dumped[index] for index in sorted(dumped, reverse=True) if index >= start)  # the first of a name wins


def _saved(file: Path, key: str) -> Any:
    saved = load_pt(file)
    if not isinstance(saved, dict) or key not in saved:
        raise TapSetError(f"{file.name} was not written by SGLang's dumper: it has no {key!r}")
    return saved[key]


def _value(file: Path) -> Tensor:
    if not (read := open_arrays(file).get("value")):
        raise TapSetError(f"{file} holds no tensor")
    return read()


def _tp_size(file: Path) -> int:
    meta = _saved(file, "meta")
    layout = meta.get("sglang_parallel_info") if isinstance(meta, dict) else None
    sizes = {key: size for key, size in layout.items() if type(size) is int} if isinstance(layout, dict) else {}
    for key in ("pp_size", "attn_dp_size", "attn_cp_size"):
        if sizes.get(key, 1) > 1:
            raise TapSetError(f"the engine ran with {key} {sizes[key]}: {_ONLY_TP}")
    return sizes.get("tp_size", 1)


class _Requests:
    """Request ids. A pass that lacks them has its requests' places in the pool, which later requests use again."""

    def __init__(self) -> None:
        self._at: dict[int, str] = {}

    def of(self, named: Mapping[str, Path]) -> list[Hashable] | None:
        if "req_pool_indices" not in named:
            return None
        places = token_ids(_value(named["req_pool_indices"]), "req_pool_indices")
        if "rids" in named and isinstance(ids := _saved(named["rids"], "value"), list):
            self._at |= {place: rid for place, rid in zip(places, ids, strict=False) if isinstance(rid, str)}
        return [self._at.get(place, place) for place in places]


def _batch(
    name: str, shards: list[Arrays], fields: Arrays, requests: list[Hashable] | None, draft: bool = False
) -> PackedBatch:
    if missing := [field for field in _FIELDS if field not in fields] + ["req_pool_indices"] * (draft and not requests):
        raise TapSetError(f"{name} has no {missing[0]}: a filter must let it through")
    tokens, positions, totals = (token_ids(fields[field](), f"{field} of {name}") for field in _FIELDS)
    lengths, speculative = _lengths(positions, totals)
    for arrays in shards:
        _drop_bypassed_routing(arrays)
    # After a verify pass, the draft's logits are those of the last accepted row, which the dump does not name.
    logit_rows = [-1] * len(positions) if draft and max(lengths, default=1) > 1 else None
    graph: Any = "draft" if draft else "trunk"
    return PackedBatch(name, graph, shards, tokens, positions, lengths, requests, {}, speculative, logit_rows)


def _lengths(positions: Sequence[int], totals: Sequence[int]) -> tuple[list[int], bool]:
    """Each sequence's rows, and whether they are proposals. `seq_lens` counts a pass's own rows unless they are."""
    if not positions or not totals:
        return [], False
    if positions[0] >= totals[0]:
        return [len(positions) // len(totals)] * len(totals), True
    lengths, offset = [], 0
    for total in totals:
        lengths.append(total - positions[offset] if 0 <= offset < len(positions) else 0)
        offset += lengths[-1]
    return lengths, False


def _drop_bypassed_routing(arrays: Arrays) -> None:
    """Where the experts' kernel routes for itself, `topk` hands on its inputs in place of weights and experts."""
    for match in filter(None, [_CHOSEN_EXPERTS.fullmatch(name) for name in arrays if ".topk." in name]):
        if arrays[match[0]]().is_floating_point():
            del arrays[match[0]]
            arrays.pop(f"{match[1]}.0", None)
