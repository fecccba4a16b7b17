"""The folders that serving engines dump, and presets for their modules' names."""

from pathlib import Path

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.engines import sglang, vllm
from tapgate.refsets.foreign.engines.slots import Dump

__all__ = ["Dump", "dump_files", "read_dump"]

_FORMATS = (  # how to find a format's files in a folder, and how to read them
    (vllm.pass_files, vllm.read_passes),
    (sglang.pass_files, sglang.read_passes),
    (sglang.dumper_files, sglang.read_dumper),
)


def dump_files(folder: Path) -> list[Path]:
    """The files of the dump in this folder, if there is one."""
    return [file for find, _ in _FORMATS for file in find(folder)]


def read_dump(folder: Path) -> Dump | None:
    for find, read in _FORMATS:
        if files := find(folder):
            try:
                return read(files)
            except TapSetError as error:
                raise TapSetError(f"{folder}: {error}") from None
    return None
