"""Join the shards that llama-gguf-split writes."""

import re
from pathlib import Path

from tapgate.model.errors import BadInput
from tapgate.model.files.gguf.header import Entry, Header, read_header
from tapgate.model.files.limits import MAX_ENTRIES, MAX_HEADER_BYTES, MAX_SHARDS
from tapgate.model.messages import naming, shown

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def _read_shard(path: Path, index: int, count: int) -> Header:
    label = f"shard {index + 1} of {count}, {shown(path.name, 255)}"
    if not path.exists():
        raise BadInput(f"missing {label}")
    with naming(label):
        shard = read_header(path)
    if (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (index, count):
        raise BadInput(f"{label}: its header gives it another place; the shards are renamed or mixed")
    return shard


def _read_all(beside: Path, stem: str, count: int) -> list[Header]:
    if count > MAX_SHARDS:
        raise BadInput(f"it has {count:,} shards, and the limit is {MAX_SHARDS:,}")
    shards, header_bytes, entries = [], 0, 0
    for index in range(count):
        shard = _read_shard(beside.with_name(f"{stem}-{index + 1:05}-of-{count:05}.gguf"), index, count)
        header_bytes += shard.header_bytes
        entries += len(shard.entries) + len(shard.metadata)
        if header_bytes > MAX_HEADER_BYTES or entries > 2 * MAX_ENTRIES:
            raise BadInput(
                f"the shards' headers together pass the limit of {MAX_HEADER_BYTES:,} bytes, "
                f"or of {2 * MAX_ENTRIES:,} keys and tensors"
            )
        shards.append(shard)
    return shards


def read_shards(path: Path) -> Header:
    """The header of the whole model, from a plain file or from any one of its shards."""
    opened = read_header(path)
    count = opened.metadata.get("split.count", 1)
    if count in (0, 1):
        return opened
    # Links are followed only if need be: in Hugging Face's cache the link has the name and its target does not.
    if not SHARD_NAME.fullmatch(path.name):
        path = path.resolve()
    named = SHARD_NAME.fullmatch(path.name)
    if not named or int(named["count"]) != count or not 1 <= int(named["number"]) <= count:
        raise BadInput(
            f"one of {shown(count)} shards, but not named like NAME-00001-of-{shown(count):0>5}.gguf, "
            "so the others cannot be found"
        )
    shards = _read_all(path, named["stem"], int(named["count"]))
    entries: dict[str, Entry] = {}
    for shard in shards:
        if twice := entries.keys() & shard.entries.keys():
            raise BadInput(f"{shown(min(twice))} is in two shards; they come from different splits")
        entries |= shard.entries
    for shard in shards:
        declared = shard.metadata.get("split.tensors.count", len(entries))
        if declared != len(entries):
            raise BadInput(
                f"the shards hold {len(entries)} tensors and declare {shown(declared)}; they come from different splits"
            )
    paths = tuple(shard.paths[0] for shard in shards)
    nbytes, header_bytes = sum(shard.nbytes for shard in shards), sum(shard.header_bytes for shard in shards)
    return Header(paths, shards[0].metadata, entries, nbytes, header_bytes)
