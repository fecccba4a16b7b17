"""Another engine's taps, in whichever form they were saved."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign import engines, unjudged
from tapgate.refsets.foreign.assemble import MappedTap
from tapgate.refsets.foreign.name_map import NameMap, Names, name_map_file, read_name_map
from tapgate.refsets.foreign.passes import TOKENS, MappedPass, PassReader
from tapgate.refsets.foreign.widths import Dimensions
from tapgate.refsets.source import Info, TapSource, stem_of
from tapgate.refsets.steps import Step
from tapgate.refsets.store import manifest
from tapgate.refsets.store.containers import Arrays, npy_files, open_arrays, token_ids
from tapgate.refsets.store.manifest import Manifest, read_manifest
from tapgate.refsets.store.reader import StoredTaps, open_steps
from tapgate.refsets.store.stored_steps import StoredStep
from tapgate.refsets.store.verify import check_files, check_model, locate, manifest_of
from tapgate.refsets.store.writer import DATA_FILE

__all__ = ["Names", "apply_map", "input_files", "open_taps"]

_ACTIVATIONS = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}


def open_taps(
    path: str | os.PathLike[str],
    spec: Dimensions,
    names: Names = None,
    model: str | None = None,
    pairing: str | None = None,
    respell: Callable[[str], str] | None = None,
) -> StoredTaps:
    """Open a tap set, a manifest with its files, a serving engine's dump, or one pass in a file or a folder of `.npy`.

    Names that the map does not know are kept, and so is each tap's shape. `model` is the identity that the taps must
    have if they declare one. `pairing` overrides the declared one. `respell` corrects names that match no rule.
    """
    path, name_map, notices = Path(path), replace(read_name_map(names), respell=respell), []
    if listing := _manifest_path(path):
        found, passes = _listed_passes(listing, name_map, spec, model)
    elif dump := engines.read_dump(path):
        name_map, notices = read_name_map(dump.engine) if names is None else name_map, dump.notices
        found, passes = _dumped_passes(dump, name_map, spec)
    else:
        found, passes = _one_pass(path, name_map.mapped([open_arrays(path)], spec), spec, pairing)
    taps = _source(path, found, passes, name_map, spec)
    taps.info = replace(taps.info, pairing=pairing or taps.info.pairing)
    taps.notices += notices
    return taps


def apply_map(
    source: TapSource, spec: Dimensions, names: Names = None, respell: Callable[[str], str] | None = None
) -> StoredTaps:
    """The same taps under our names and in our orders, for a source that is already open."""
    name_map, passes = replace(read_name_map(names), respell=respell), []
    for index, step in enumerate(source.steps):
        arrays: Arrays = {name: partial(source.read, index, name) for name in source.names(index)}
        passes.append(MappedPass(name_map.mapped([arrays], spec), [step]))
    taps = _source(Path(), _manifest(source.info, passes), passes, name_map, spec)
    taps.notices = list(dict.fromkeys([*getattr(source, "notices", ()), *taps.notices]))
    return taps


def input_files(path: str | os.PathLike[str] | None, names: Names = None) -> list[Path]:
    """Every file that `open_taps` or `open_set` would read, the name map included. It needs no model and no torch."""
    files = [file] if (file := name_map_file(names)) else []
    if path is None:
        return files
    parts = engines.dump_files(Path(path)) or [Path(path)]
    if listing := _manifest_path(Path(path)):
        parts = [listing, *(listing.parent / name for name in manifest.named_files(listing))]
    return files + [file for part in parts for file in (npy_files(part) if os.path.isdir(part) else [part])]


def _manifest_path(path: Path) -> Path | None:
    if path.is_dir() and any(name == manifest.NAME or DATA_FILE.fullmatch(name) for name in os.listdir(path)):
        return manifest_of(path)
    return path if path.suffix.lower() == ".json" else None


def _manifest(info: Info, passes: Sequence[MappedPass]) -> Manifest:
    return Manifest(info, [StoredStep(step) for found in passes for step in found.steps])


def _source(path: Path, found: Manifest, passes: Sequence[MappedPass], names: NameMap, spec: Dimensions) -> StoredTaps:
    reader = PassReader(names.orders, spec)
    arrays = [of_step for one in passes for of_step in reader.arrays(one)]
    taps = StoredTaps(path, found, arrays)
    offered = {name for step, of_step in zip(taps.steps, arrays, strict=True) if step.tapped for name in of_step}
    layers, notices = unjudged.layers_to_judge(taps.info.layers, offered, spec)
    taps.info = replace(taps.info, layers=layers)
    taps.notices = unjudged.steps_without_taps(taps.steps, arrays) + notices
    return taps


def _listed_passes(
    path: Path, name_map: NameMap, spec: Dimensions, model: str | None
) -> tuple[Manifest, list[MappedPass]]:
    folder = path.parent

    def tokens_in(files: Sequence[str], graph: str, packed: bool) -> list[int]:
        for file in files:
            if tap := _tokens_tap(name_map.mapped([open_arrays(locate(folder, file))], spec), graph):
                return _token_ids(tap, folder / file, packed)
        raise TapSetError("it has no 'tokens', in the manifest or in its files")

    found = read_manifest(path, tokens_in)
    check_model(found, folder, model)
    check_files(found, folder)
    arrays, steps, passes, index = open_steps(folder, found), found.steps, [], 0
    of_trunk = {name for entry in found.entries if entry.step.graph == "trunk" for name in entry.files}
    while index < len(steps):
        entry = found.entries[index]
        shards = [open_arrays(locate(folder, name)) for name in entry.shards] or [{}]
        if twice := sorted(arrays[index].keys() & shards[0].keys()):
            raise TapSetError(f"{folder}: step {index} has two taps named {twice[0]!r}")
        taps = name_map.mapped([arrays[index] | shards[0], *shards[1:]], spec)
        if entry.step.graph == "draft" and of_trunk.intersection(entry.files):
            taps.pop("tokens", None)  # they are the trunk's
        sequences = len(entry.packing.offsets) if entry.packing else 1
        passes.append(MappedPass(taps, steps[index : index + sequences], entry.packing))
        _check_tokens(passes[-1], index, path)
        index += sequences
    return found, passes


def _check_tokens(found: MappedPass, first: int, path: Path) -> None:
    """Where both the manifest and the file give tokens, one of them is wrong unless they agree."""
    if not (tap := _tokens_tap(found.taps, found.steps[0].graph)):
        return
    saved = token_ids(tap.shards[0](), f"{tap.theirs!r} of step {first} in {path.parent}")
    rows, offsets = (found.packing.rows, found.packing.offsets) if found.packing else (found.steps[0].rows, (0,))
    if len(saved) != rows:
        raise TapSetError(f"{path}: step {first} has {rows} rows, but {tap.theirs!r} in its file has {len(saved)}")
    for index, (step, offset) in enumerate(zip(found.steps, offsets, strict=True), first):
        for row, token in enumerate(step.tokens):
            if token != saved[offset + row]:
                raise TapSetError(
                    f"{path}: step {index} lists the token {token} in row {row}, "
                    f"but {tap.theirs!r} in its file has {saved[offset + row]}"
                )


def _dumped_passes(dump: engines.Dump, name_map: NameMap, spec: Dimensions) -> tuple[Manifest, list[MappedPass]]:
    """A dump declares what it shows: the activations' type by its norms, and the tapped layers by their taps."""
    passes = [MappedPass(name_map.mapped(one.shards, spec), one.steps, one.packing) for one in dump.passes]
    taps = {name: tap for found in passes for name, tap in found.taps.items()}
    norms = Counter(str(tap.shards[0]().dtype) for name, tap in taps.items() if stem_of(name) == "attn_norm")
    activations = _ACTIVATIONS.get(norms.most_common(1)[0][0]) if norms else None
    layers = unjudged.layers_of((name for name in taps if stem_of(name) != "l_out"), spec)
    partly = layers and not layers >= set(range(spec.layers))
    precision = replace(dump.info.precision, activations=activations)
    info = replace(dump.info, precision=precision, layers=tuple(sorted(layers)) if partly else None)
    return _manifest(info, passes), passes


def _one_pass(
    path: Path, taps: dict[str, MappedTap], spec: Dimensions, pairing: str | None
) -> tuple[Manifest, list[MappedPass]]:
    """A trunk step from position 0, and the draft forward over it if there are draft taps."""
    if "tokens" not in taps:
        raise TapSetError(f"{path} has no array named 'tokens': save the token ids of the pass under that name")
    tokens = _token_ids(taps["tokens"], path)
    draft = {n: tap for n, tap in taps.items() if n.startswith(("mtp_", "draft.")) or n.endswith(f"-{spec.layers}")}
    fed = tokens
    if "draft.tokens" in draft:
        fed = _token_ids(draft["draft.tokens"], path)
    elif draft and pairing == "shifted":
        fed = _shifted(tokens, draft, spec, path)
    try:
        trunk = {name: tap for name, tap in taps.items() if name not in draft}
        passes = [MappedPass(trunk, [Step("trunk", 0, tuple(tokens), tuple(range(len(tokens))), len(tokens))])]
        if draft:
            passes.append(MappedPass(draft, [Step("draft", 0, tuple(fed), tuple(range(len(fed))), len(fed))]))
    except TapSetError as error:
        raise TapSetError(f"{path}: {error}") from None
    return _manifest(Info(), passes), passes


def _shifted(tokens: list[int], draft: dict[str, MappedTap], spec: Dimensions, path: Path) -> list[int]:
    """The draft's row p takes token p + 1, so the last row's token is not among the trunk's."""
    widths = dict.fromkeys(("mtp_tok_embd", "mtp_enorm"), spec.width)
    widths |= dict.fromkeys(("mtp_hnorm", "mtp_eh_proj", "mtp_post_ffn", "draft.h_nextn"), spec.residual_width)
    rows = (tap.shards[0]().numel() / widths[stem_of(name)] for name, tap in draft.items() if stem_of(name) in widths)
    if len(tokens) in (1, next(rows, None)):
        raise TapSetError(
            f"{path}: the draft has a row for the last token, and with shifted pairing that row takes a token that "
            "is not in 'tokens': save the draft's own as 'draft.tokens'"
        )
    return tokens[1:]


def _tokens_tap(taps: dict[str, MappedTap], graph: str) -> MappedTap | None:
    return taps.get(TOKENS.get(graph, "tokens")) or taps.get("tokens")


def _token_ids(tap: MappedTap, path: Path, packed: bool = False) -> list[int]:
    ids = tap.shards[0]()
    if not packed and sum(size > 1 for size in ids.shape) > 1:
        raise TapSetError(f"{tap.name!r} in {path} has the shape {list(ids.shape)}: a step takes one sequence")
    return token_ids(ids, f"{tap.name!r} in {path}")
