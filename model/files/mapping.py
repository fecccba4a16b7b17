"""Mapping a model's files into memory, so that only the parts that are used are read."""

import mmap
import stat
from pathlib import Path

from tapgate.model.errors import BadInput


def map_file(path: Path) -> mmap.mmap:
    """Map a regular file, read-only. Errors give the cause and leave naming the file to the caller."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadInput("a folder, not a file" if stat.S_ISDIR(status.st_mode) else "not a regular file")
        if status.st_size == 0:
            raise BadInput("the file is empty")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise BadInput((error.strerror or str(error)).lower()) from None
