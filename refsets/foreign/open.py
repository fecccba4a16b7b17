"""Another engine's taps, in whichever form they were saved."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.containers import Arrays, npy_files, open_arrays
from tapgate.refsets.foreign.name_map import NameMap, read_name_map
from tapgate.refsets.foreign.reorder import Dimensions
from tapgate.refsets.source import Info, TapSource
from tapgate.refsets.steps import Step
from tapgate.refsets.store import manifest
from tapgate.refsets.store.manifest import Manifest, StoredStep, read_manifest
from tapgate.refsets.store.reader import StoredTaps, open_steps
from tapgate.refsets.store.verify import check_files, check_model, locate, manifest_of
from tapgate.refsets.store.writer import DATA_FILE

Names = str | os.PathLike[str] | Mapping[str, Any] | None  # a name map's file, or its content

_TOKENS = {"trunk": "tokens", "draft": "draft.tokens"}


def open_taps(
    path: str | os.PathLike[str],
    spec: Dimensions,
    names: Names = None,
    model: str | None = None,
    pairing: str | None = None,
) -> StoredTaps:
    """Open a tap set, a manifest with its files, or one pass in a safetensors file, an `.npz` or a folder of `.npy`.

    Names that the map does not know are kept, and so is each tap's shape. `model` is the identity that the taps must
    have if they declare one. `pairing` overrides the declared one.
    """
    path, name_map = Path(path), read_name_map(names)
    if listing := _manifest_path(path):
        found, steps = _several(listing, name_map, model)
    else:
        found, steps = _one_pass(path, name_map.renamed(open_arrays(path)), spec, pairing)
    taps = StoredTaps(path, found, _in_our_order(steps, found, name_map, spec))
    taps.info = replace(taps.info, pairing=pairing or taps.info.pairing)
    return taps


def input_files(path: str | os.PathLike[str] | None, names: Names = None) -> list[Path]:
    """Every file that `open_taps` or `open_set` would read, the name map included. It needs no model and no torch."""
    files = [Path(names)] if isinstance(names, str | os.PathLike) else []
    if path is None:
        return files
    parts = [Path(path)]
    if listing := _manifest_path(Path(path)):
        parts = [listing, *(listing.parent / name for name in manifest.named_files(listing))]
    return files + [file for part in parts for file in (npy_files(part) if part.is_dir() else [part])]


def _manifest_path(path: Path) -> Path | None:
    if path.is_dir() and any(name == manifest.NAME or DATA_FILE.fullmatch(name) for name in os.listdir(path)):
        return manifest_of(path)
    return path if path.suffix.lower() == ".json" else None


def apply_map(source: TapSource, spec: Dimensions, names: Names = None) -> StoredTaps:
    """The same taps under our names and in our orders, for a source that is already open."""
    name_map, found = read_name_map(names), Manifest(source.info, [StoredStep(step) for step in source.steps])
    steps = [
        name_map.renamed({name: partial(source.read, index, name) for name in source.names(index)})
        for index in range(len(source.steps))
    ]
    return StoredTaps(Path(), found, _in_our_order(steps, found, name_map, spec))


def _in_our_order(steps: list[Arrays], found: Manifest, name_map: NameMap, spec: Dimensions) -> list[Arrays]:
    return [
        {
            name: partial(name_map.orders.read, read, name, step.rows, spec)
            for name, read in arrays.items()
            if name not in _TOKENS.values()
        }
        for arrays, step in zip(steps, found.steps, strict=True)
    ]


def _several(path: Path, name_map: NameMap, model: str | None) -> tuple[Manifest, list[Arrays]]:
    folder = path.parent

    def tokens_in(files: list[str]) -> list[int]:
        for file in files:
            arrays = name_map.renamed(open_arrays(locate(folder, file)))
            if "tokens" in arrays:
                return _token_ids(arrays, "tokens", folder / file)
        raise TapSetError("it has no 'tokens', in the manifest or in its files")

    found = read_manifest(path, tokens_in)
    check_model(found, folder, model)
    check_files(found, folder)
    return found, [name_map.renamed(arrays) for arrays in open_steps(folder, found)]


def _one_pass(path: Path, arrays: Arrays, spec: Dimensions, pairing: str | None) -> tuple[Manifest, list[Arrays]]:
    """A trunk step from position 0, and the draft forward over it if there are draft taps."""
    if "tokens" not in arrays:
        raise TapSetError(f"{path} has no array named 'tokens': save the token ids of the pass under that name")
    tokens = _token_ids(arrays, "tokens", path)
    draft = {n: read for n, read in arrays.items() if n.startswith(("mtp_", "draft.")) or n.endswith(f"-{spec.layers}")}
    passes = {"trunk": (tokens, {name: read for name, read in arrays.items() if name not in draft})}
    if "draft.tokens" in draft:
        passes["draft"] = (_token_ids(draft, "draft.tokens", path), draft)
    elif draft:
        passes["draft"] = (_shifted(tokens, draft, spec, path) if pairing == "shifted" else tokens, draft)
    try:
        entries = [
            StoredStep(Step("draft" if graph == "draft" else "trunk", 0, tuple(ids), tuple(range(len(ids))), len(ids)))
            for graph, (ids, _) in passes.items()
        ]
    except TapSetError as error:
        raise TapSetError(f"{path}: {error}") from None
    return Manifest(Info(), entries), [taps for _, taps in passes.values()]


def _shifted(tokens: list[int], draft: Arrays, spec: Dimensions, path: Path) -> list[int]:
    """The draft's row p takes token p + 1, so the last row's token is not among the trunk's."""
    stems = ("mtp_tok_embd", "mtp_enorm", "mtp_hnorm", "mtp_eh_proj", "mtp_post_ffn", "draft.h_nextn")
    wide = next((read for name, read in draft.items() if name.startswith(stems)), None)
    if len(tokens) == 1 or (wide and wide().numel() == len(tokens) * spec.width):
        raise TapSetError(
            f"{path}: the draft has a row for the last token, and with shifted pairing that row takes a token that "
            "is not in 'tokens': save the draft's own as 'draft.tokens'"
        )
    return tokens[1:]


def _token_ids(arrays: Arrays, name: str, path: Path) -> list[int]:
    ids = arrays[name]()
    if sum(size > 1 for size in ids.shape) > 1:
        raise TapSetError(f"{name!r} in {path} has the shape {list(ids.shape)}: a step takes one sequence")
    if ids.is_floating_point() and (ids.element_size() < 4 or not bool((ids.isfinite() & (ids == ids.round())).all())):
        raise TapSetError(f"{name!r} in {path} holds {ids.dtype} values that are not exact token ids: save integers")
    return [int(token) for token in ids.flatten().tolist()]
