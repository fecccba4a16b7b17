"""Putting a new set in place, so that the destination holds one whole set at every moment."""

import ctypes
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tapgate.refsets.errors import TapSetError, some_of
from tapgate.refsets.store import manifest
from tapgate.refsets.store.verify import verify_set
from tapgate.refsets.store.writer import DATA_FILE

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NO_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)  # NFS without its lock daemon, some Lustre

# What systems leave in a folder: the Finder's settings, macOS's attributes, and a file that is still open over NFS.
_LITTER = re.compile(r"\.DS_Store|\._(manifest\.json|step-.*|\.DS_Store)|\.nfs[0-9a-f.]+")


@contextmanager
def installing(
    destination: str | os.PathLike[str], replace: bool = False, notice: Callable[[str], None] = lambda line: None
) -> Iterator[Path]:
    """Give an empty folder beside the destination; once the caller has filled it, verify it and swap it in.

    A destination that cannot take the set is refused on entry. A second installer waits for the first.
    """
    # Resolved first: with a trailing slash or a link, "beside" could otherwise be inside.
    place = Path(os.path.realpath(destination))
    try:
        _holds_set(place)
        _make_parents(place)
        staging = _beside(place, "staging")
        with _locked(place, notice):
            _tidy(place, staging)
            _check(place, replace)
            staging.mkdir()
            try:
                yield staging
                verify_set(staging)
                _sync(staging)
                _check(place, replace)
                _swap(staging, place)
            except BaseException:
                with suppress(OSError, TapSetError):
                    _tidy(place, staging)
                raise
            _tidy(place, staging)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise TapSetError(f"cannot install a set at {place}: {error.strerror}{where}") from None


def _check(place: Path, replace: bool) -> None:
    if _holds_set(place) and not replace:
        raise TapSetError(f"{place} already holds a set: replacing it takes --replace")


def _holds_set(place: Path) -> bool:
    """False for nothing or an empty folder. Whatever else is not a set is refused."""
    if not os.path.lexists(place):
        return False
    if not place.is_dir():
        raise TapSetError(f"{place} is a file, and will not be replaced: name a folder")
    own = _own_files(place)
    if others := sorted(set(os.listdir(place)) - own - _litter(place)):
        held = some_of([repr(name) for name in others], 1)
        raise TapSetError(f"{place} holds {held}, not a set's own files, and will not be replaced")
    if os.path.ismount(place):
        raise TapSetError(f"{place} is a mount point, which cannot be swapped: name a folder inside it")
    if not os.access(place, os.W_OK):
        raise TapSetError(f"{place} is read-only")
    return bool(own)


def _listed(folder: Path) -> set[str] | None:
    """The files that the folder's manifest lists. None if it has no manifest that reads as a set's."""
    path = folder / manifest.NAME
    try:  # a failure to read is no answer, and is raised
        document = json.loads(path.read_bytes()) if path.is_file() else None
    except (ValueError, RecursionError):
        return None
    if isinstance(document, dict) and document.get("format") == manifest.FORMAT:
        return set(files) if isinstance(files := document.get("files"), dict) else None
    return None


def _own_files(folder: Path) -> set[str]:
    """Beside data files of ours, a manifest counts even when it is damaged. Alone, it must be known for a set's."""
    with os.scandir(folder) as entries:
        files = {entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
    listed = _listed(folder)
    own = {name for name in files if DATA_FILE.fullmatch(name) or name in (listed or ())}
    return own | (files & {manifest.NAME}) if own or listed is not None else own


def _litter(folder: Path) -> set[str]:
    return set(filter(_LITTER.fullmatch, os.listdir(folder)))


def _beside(place: Path, job: str) -> Path:
    name = place.name
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return place.with_name(f".{name}.tapgate-{job}")


def _make_parents(place: Path) -> None:
    for parent in reversed(place.parents):
        if not os.path.lexists(parent):
            parent.mkdir(exist_ok=True)
            _sync(parent.parent)
        elif not parent.is_dir():
            raise TapSetError(f"cannot install a set at {place}: {parent} is a file")


@contextmanager
def _locked(place: Path, notice: Callable[[str], None]) -> Iterator[None]:
    """Hold a lock that ends with the process, and leave no file behind. NFS locks only a file that is open to write."""
    path = _beside(place, "lock")
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                notice(f"waiting for another run that installs {place}")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                notice(f"this file system has no locks: start no other run that installs {place}")
            if _is_at(descriptor, path):  # else the last holder removed it while this run waited
                try:
                    yield
                finally:
                    with suppress(OSError):
                        os.unlink(path)
                return
        finally:
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):  # the second, where another NFS client removed it
            raise
        return False


def _swap(staging: Path, place: Path) -> None:
    if place.exists():
        shutil.copymode(place, staging)
    if not place.exists() or not os.listdir(place):
        os.rename(staging, place)
    elif not _exchange(staging, place):
        # Two renames would leave a moment with no set. Data files are named by content, so the new ones can join the
        # old, and one rename of the manifest then turns the folder from the old set into the new.
        new = set(os.listdir(staging)) - _litter(staging)
        stale = _own_files(place) - new
        for name in new - {manifest.NAME}:
            os.rename(staging / name, place / name)
        _sync(place)
        os.rename(staging / manifest.NAME, place / manifest.NAME)
        _sync(place)
        for name in stale:
            os.unlink(place / name)
    _sync(place.parent)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. False where the system or the file system cannot."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    if rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in _NO_EXCHANGE:
        return False
    raise OSError(code, os.strerror(code))


def _tidy(place: Path, staging: Path) -> None:
    """Clear the staging folder, and the data files that a swap in place left over. Nothing but a set's files goes."""
    if not os.path.lexists(staging):
        return
    if staging.is_symlink() or not staging.is_dir():
        raise TapSetError(f"{staging} is in the way: move it")
    if (listed := _listed(place)) is not None:
        for name in _own_files(place) - listed - {manifest.NAME}:
            os.unlink(place / name)
    for name in sorted(_own_files(staging) - {manifest.NAME}):
        os.unlink(staging / name)
    (staging / manifest.NAME).unlink(missing_ok=True)  # last, as it says which files are the set's
    for name in _litter(staging):
        (staging / name).unlink(missing_ok=True)
    if others := os.listdir(staging):
        raise TapSetError(f"{staging} holds {others[0]!r}, which is not a set's own file: move it")
    os.rmdir(staging)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
