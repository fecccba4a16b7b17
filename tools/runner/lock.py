"""A lock for each GPU, shared by every user of the machine. The kernel frees it when its holder dies."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tapgate.model.device import Device
from tapgate.model.errors import Busy

POLL_SECONDS = 0.2


def lock_path(name: str) -> Path:
    # Not $TMPDIR, which differs between users and between CI jobs.
    folder = Path(os.environ.get("TAPGATE_LOCK_DIR") or "/tmp")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"tapgate-{name}.lock"


def open_lock(path: Path) -> int:
    """A descriptor to lock. NFS locks only files that are open for writing, so every user may write this empty one."""
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o666)
        return descriptor
    with suppress(PermissionError):  # an older tapgate made it read-only, which will do on a local disk
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def gpu_id(device: Device) -> str:
    """The GPU's UUID: its index depends on CUDA_VISIBLE_DEVICES."""
    import torch

    return str(torch.cuda.get_device_properties(device.name).uuid)


@contextmanager
def gpu_lock(device: Device, wait: float, notice: Callable[[str], None]) -> Iterator[None]:
    """Keep other runs off the GPU, after waiting at most `wait` seconds for it. The CPU needs no lock."""
    if not device.is_gpu:
        yield
        return
    path = lock_path(gpu_id(device))
    descriptor = open_lock(path)
    try:
        deadline = time.monotonic() + wait
        if not try_lock(descriptor) and wait:
            notice(f"{device.name} is held by another run; waiting up to {wait:g} s")
        while not try_lock(descriptor):
            if time.monotonic() >= deadline:
                raise Busy(f"{device.name} is held by another run, after a wait of {wait:g} s (--wait; lock {path})")
            time.sleep(POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)
