import errno
import itertools
import os
import resource
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from small_sets import fill, install, tree

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.store import installer
from tapgate.refsets.store.installer import installing
from tapgate.refsets.store.verify import verify_set

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CHANGES = {"open", "write", "flush", "fsync", "mkdir", "chmod", "rename", "unlink", "rmdir", "flock"}
NEED_SPACE = {"open", "write", "flush", "fsync", "mkdir", "rename"}


@pytest.fixture(params=["exchange", "no exchange"])
def swap(request, monkeypatch):
    """Both ways of replacing a set."""
    if request.param == "no exchange":
        monkeypatch.setattr(installer, "_exchange", lambda one, other: False)


def model_at(place):
    return verify_set(place).info.model


def assert_only_a_set(place, model):
    manifest = verify_set(place)
    assert manifest.info.model == model
    assert set(os.listdir(place)) == {"manifest.json", *manifest.checksums}
    assert os.listdir(place.parent) == [place.name]


@contextmanager
def before_call(number, names, action):
    """Run `action` just before the `number`th of these calls into the file system."""
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in names and next(calls) == number:
            action()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def in_child(work):
    """Start `work` in another process, which exits 0, or 2 on a refusal."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        work()
        code = 0
    except TapSetError:
        code = 2
    finally:
        os._exit(code)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def killed_at(number, place, model):
    def work():
        with before_call(number, CHANGES, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            install(place, model, replace=True)

    code = exit_code(in_child(work))
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize(
    "spelling", ["{}/set", "{}/set/", "{}/set//", "{}/set/.", "set", "./set/", "../link", "../link/"]
)
@pytest.mark.parametrize("existing", [False, True])
def test_every_spelling_names_one_place(tmp_path, monkeypatch, swap, spelling, existing):
    place = tmp_path / "parent" / "set"
    place.parent.mkdir()
    (tmp_path / "link").symlink_to(place)
    monkeypatch.chdir(place.parent)
    if existing:
        install(place, "old")
    with installing(spelling.format(place.parent), replace=existing) as staging:
        assert staging.parent == place.parent
        fill(staging, "new")
    assert_only_a_set(place, "new")
    assert (tmp_path / "link").readlink() == place


def test_missing_parents_are_made(tmp_path):
    place = tmp_path / "a" / "b c" / ("é" * 127)
    install(place, "new")
    assert_only_a_set(place, "new")


def test_an_empty_folder_takes_a_set_and_keeps_its_mode(tmp_path):
    (tmp_path / "set").mkdir(0o750)
    install(tmp_path / "set", "new")
    assert_only_a_set(tmp_path / "set", "new")
    assert (tmp_path / "set").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("existing", [False, True])
def test_what_macos_and_nfs_leave_in_a_folder_is_no_obstacle(tmp_path, swap, existing):
    place = tmp_path / "set"
    install(place, "old") if existing else place.mkdir()
    for name in (".DS_Store", "._manifest.json", ".nfs000000000001a2b300000004"):
        (place / name).write_bytes(b"\0")
    install(place, "new", replace=existing)
    assert (model_at(place), os.listdir(tmp_path)) == ("new", ["set"])


def test_a_system_without_renameat2_or_locks_still_installs(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    install(tmp_path / "set", "old")
    monkeypatch.setattr(installer.ctypes, "CDLL", lambda *_, **__: object())
    monkeypatch.setattr(installer.fcntl, "flock", no_locks)
    notices = []
    with installing(tmp_path / "set", True, notices.append) as staging:
        fill(staging, "new")
    assert_only_a_set(tmp_path / "set", "new")
    assert "has no locks" in notices[0]


def refused(root, destination, replace, cause):
    before = tree(root)
    with pytest.raises(TapSetError, match=cause), installing(destination, replace):
        pytest.fail("the long work started")
    assert tree(root) == before


def test_replacing_takes_the_flag(tmp_path):
    install(tmp_path / "set", "old")
    refused(tmp_path, tmp_path / "set", False, "takes --replace")


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("suffix", ["", "/", "/below", "/far/below"])
def test_a_file_is_refused(tmp_path, replace, suffix):
    (tmp_path / "file").write_text("mine")
    refused(tmp_path, f"{tmp_path}/file{suffix}", replace, "is a file")


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("with_set", [False, True])
@pytest.mark.parametrize("other", ["notes.txt", ".hidden", "model.safetensors", "folder/", "link"])
def test_a_folder_that_holds_anything_else_is_refused(tmp_path, replace, with_set, other):
    place = tmp_path / "set"
    install(place, "old") if with_set else place.mkdir()
    if other == "link":
        (place / "step-0009-0123456789ab.safetensors").symlink_to(tmp_path)
    elif other.endswith("/"):
        (place / other).mkdir()
    else:
        (place / other).write_text("mine")
    refused(tmp_path, place, replace, "not a set's own files")


@pytest.mark.parametrize("content", ['{"name": "a web app"}', '{"steps": [{"tokens": [1]}]}', "not JSON"])
def test_some_other_manifest_is_not_a_set(tmp_path, content):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "manifest.json").write_text(content)
    refused(tmp_path, tmp_path / "set", True, "manifest.json")


@pytest.mark.parametrize("damage", [Path.unlink, lambda manifest: manifest.write_text('{"for')])
def test_a_damaged_set_can_be_replaced(tmp_path, swap, damage):
    install(tmp_path / "set", "old")
    damage(tmp_path / "set" / "manifest.json")
    install(tmp_path / "set", "new", replace=True)
    assert_only_a_set(tmp_path / "set", "new")


def test_a_file_saved_in_the_destination_meanwhile_is_not_lost(tmp_path):
    install(tmp_path / "set", "old")
    with pytest.raises(TapSetError, match="notes"), installing(tmp_path / "set", True) as staging:
        fill(staging, "new")
        (tmp_path / "set" / "notes").write_text("mine")
    assert model_at(tmp_path / "set") == "old"
    assert (tmp_path / "set" / "notes").read_text() == "mine"


def test_a_link_in_place_of_the_staging_folder_is_not_followed(tmp_path):
    install(tmp_path / "other", "old")
    (tmp_path / ".set.tapgate-staging").symlink_to(tmp_path / "other")
    refused(tmp_path, tmp_path / "set", True, "in the way")


def test_a_set_that_does_not_verify_is_not_installed(tmp_path):
    install(tmp_path / "set", "old")
    with pytest.raises(TapSetError, match="truncated"), installing(tmp_path / "set", True) as staging:
        os.truncate(staging / min(fill(staging, "new").checksums), 10)
    assert_only_a_set(tmp_path / "set", "old")


def test_an_interrupted_dump_leaves_the_old_set(tmp_path):
    install(tmp_path / "set", "old")
    with pytest.raises(KeyboardInterrupt), installing(tmp_path / "set", True) as staging:
        fill(staging, "new")
        raise KeyboardInterrupt
    assert_only_a_set(tmp_path / "set", "old")


def test_everything_is_synced_before_the_swap_and_the_old_set_goes_last(tmp_path, monkeypatch):
    install(tmp_path / "set", "old")
    events = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    for owner, name in ((installer, "_swap"), (os, "unlink")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, name=name, real=real: (events.append(name), real(*args)))
    with installing(tmp_path / "set", True) as staging:
        fill(staging, "new")
        written = {path.stat().st_ino for path in (staging, *staging.iterdir())}
    assert set(events[: events.index("_swap")]) == written
    after = events[events.index("_swap") + 1 :]
    assert isinstance(after[0], int) and "unlink" in after and tmp_path.stat().st_ino in after


@pytest.mark.parametrize("start", ["nothing", "a set", "a set and a killed run's files"])
def test_kill_at_any_step_leaves_one_whole_set_and_the_next_run_clears_up(tmp_path, swap, start):
    seen = []
    for number in itertools.count():
        place = tmp_path / str(number) / "set"
        if start != "nothing":
            install(place, "old")
        if "killed" in start:
            (left := place.with_name(".set.tapgate-staging")).mkdir()
            fill(left, "lost")
        if not killed_at(number, place, "new"):
            break
        seen.append(model_at(place) if start != "nothing" or place.exists() else "old")
        install(place, "next", replace=True)
        assert_only_a_set(place, "next")
    assert number > 20
    assert [model for model, _ in itertools.groupby(seen)] == ["old", "new"]


def test_even_a_refused_run_clears_what_a_killed_one_left(tmp_path, swap):
    for number in itertools.count():
        place = tmp_path / str(number) / "set"
        install(place, "old")
        if not killed_at(number, place, "new"):
            break
        model = model_at(place)
        with pytest.raises(TapSetError, match="--replace"):
            install(place, "next")
        assert_only_a_set(place, model)


def test_a_full_disk_at_any_step_leaves_one_whole_set(tmp_path, swap):
    failures = []

    def full():
        failures.append(number)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for number in itertools.count():
        place = tmp_path / str(number) / "set"
        install(place, "old")
        try:
            with before_call(number, NEED_SPACE, full):
                install(place, "new", replace=True)
            assert model_at(place) == "new"
        except TapSetError as error:
            assert "No space left" in str(error)
            assert model_at(place) in ("old", "new")
        if number not in failures:
            break
        install(place, "next", replace=True)
        assert_only_a_set(place, "next")
    assert len(failures) > 15


def test_a_write_that_the_system_cuts_short_leaves_the_old_set_alone(tmp_path):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        install(tmp_path / "set", "new", replace=True)

    install(tmp_path / "set", "old")
    assert exit_code(in_child(work)) == 2
    assert_only_a_set(tmp_path / "set", "old")


@pytest.mark.parametrize("replace", [False, True])
def test_a_second_installer_waits_and_then_needs_the_flag(tmp_path, swap, replace):
    waiting, outcome = threading.Event(), []

    def second():
        try:
            with installing(f"{tmp_path}/set/", replace, lambda line: waiting.set()) as staging:
                outcome.append(model_at(tmp_path / "set"))
                fill(staging, "second")
        except TapSetError as error:
            outcome.append(str(error))

    with installing(tmp_path / "set") as staging:
        fill(staging, "first")
        (thread := threading.Thread(target=second)).start()
        assert waiting.wait(60)
    thread.join()
    assert outcome == ["first"] if replace else "--replace" in outcome[0]
    assert_only_a_set(tmp_path / "set", "second" if replace else "first")


def test_many_installers_at_once_leave_one_whole_set(tmp_path, swap):
    def work(model):
        for _ in range(5):
            install(tmp_path / "new" / "set", model, replace=True)

    children = [in_child(lambda model=model: work(model)) for model in "abcd"]
    assert [exit_code(pid) for pid in children] == [0] * 4
    assert_only_a_set(tmp_path / "new" / "set", model_at(tmp_path / "new" / "set"))
