import errno
import fcntl
import os

from tapgate.tools.runner.lock import open_lock, try_lock


def test_lock_works_where_only_a_writer_may_lock(tmp_path, monkeypatch):
    def flock_as_on_nfs(descriptor, operation, flock=fcntl.flock):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    first, second = open_lock(tmp_path / "lock"), open_lock(tmp_path / "lock")
    assert (try_lock(first), try_lock(second)) == (True, False)
    os.close(first)
    assert try_lock(second)
    os.close(second)
    assert (tmp_path / "lock").stat().st_mode & 0o777 == 0o666  # for the machine's other users
