import json
import shutil

import pytest
from ci_support import History
from click.testing import CliRunner

from tapgate.gates.verdict import Clause, Failure
from tapgate.model.device import INTERPRETER
from tapgate.tools.cli import main
from tapgate.tools.evidence import content, digest
from tapgate.tools.evidence.git import Repository
from tapgate.tools.evidence.reach import GPU_GATES

ALL = list(GPU_GATES)
ENGINE = ["taps", "schedule", "sampling", "placement", "mutants"]
NO_DRAFT = Clause.not_run("draft_holds", "the file has no draft")


@pytest.fixture
def history(tmp_path, monkeypatch):
    history = History(tmp_path / "repository")
    monkeypatch.chdir(history.root)
    return history


@pytest.fixture
def changed(history):
    history.commit({"kernels/norm.py": "x = 2\n"})
    return history


def check(*arguments):
    result = CliRunner().invoke(main, ["evidence", "check", "--json", *map(str, arguments or ["--base", "main"])])
    found = json.loads(result.stdout)
    assert result.exit_code == {"pass": 0, "fail": 1, None: 2}[found.get("verdict")]
    return found


@pytest.mark.parametrize(
    ("path", "needed"),
    [
        ("docs/ci.md", []),
        ("kernels/README.md", []),
        ("tests/test_x.py", []),
        ("gates/report/html/page.css", []),
        ("gates/mutants/catalogue/trunk.py", ["mutants"]),
        ("gates/placement/gate.py", ["placement", "mutants"]),
        ("gates/report/junit.py", []),
        ("model/text/chat.py", []),
        ("refsets/store/reader.py", []),
        ("tests/kernels/test_x.py", ["gpu-tests"]),
        ("tests/model/memory/test_driver.py", ["gpu-tests"]),
        ("gates/oracle/weights/gguf.py", ["gpu-tests"]),
        ("gates/pins.py", ENGINE),
        ("kernels/formats/iq_grids.py", ALL),
        ("kernels/new folder/é\n.py", ALL),
        ("refsets/embedded/set/manifest.json", ENGINE),
        ("pyproject.toml", ALL),
    ],
)
def test_diff_decides_the_gates(history, path, needed):
    history.write({path: "new"})
    assert check()["needed"] == needed
    history.commit()
    found = check("--base", "main", "--head", "HEAD")
    assert (found["needed"], found["verdict"]) == (needed, "fail" if needed else "pass")


def test_moving_a_kernel_out_of_reach_is_a_change(history):
    history.git("mv", "kernels/norm.py", "norm.md")
    assert check()["changed"] == ["kernels/norm.py"]


def test_what_the_base_gained_since_is_no_part_of_the_change(history):
    history.commit({"README.md": "new"})
    history.git("checkout", "-q", "main")
    history.commit({"kernels/norm.py": "x = 3\n"})
    history.git("checkout", "-q", "change")
    assert check()["needed"] == []


def test_every_needed_gate_must_be_shown_and_runs_add_up(changed):
    changed.record(["taps"])
    assert check()["recipe"] == f"just gate-gpu-qwen35moe-mtp {' '.join(ALL[1:])} --evidence .evidence"
    changed.record(ALL[1:])
    assert check()["verdict"] == "pass"


def test_record_outlives_docs_but_not_an_edit(changed):
    name = changed.record().name
    changed.commit({"README.md": "new", "kernels/__pycache__/norm.pyc": "", "kernels/.norm.py.swp": ""})
    assert check()["verdict"] == "pass"
    changed.write({"model/new.py": ""})
    assert check()["ignored"] == {f".evidence/{name}": "changed since the run: model/new.py"}
    assert check()["verdict"] == "fail"


KERNEL = 'def norm(x, eps):\n    """Norm."""\n    return f"{x:>{eps}}", x * (eps + 1)\n'


@pytest.mark.parametrize(
    ("edited", "verdict"),
    [
        ("# A comment.\n" + KERNEL.replace("Norm.", "RMS norm."), "pass"),
        (KERNEL.replace("(x, eps)", "(\n    x,\n    eps,\n)").replace("\n", "\r\n"), "pass"),
        (KERNEL.replace("+ 1", "+ 1.0"), "fail"),
        (KERNEL.replace("(eps + 1)", "eps + 1"), "fail"),
        (KERNEL.replace("eps):", "eps: constexpr):"), "fail"),
        (KERNEL + "(", "fail"),
    ],
)
def test_record_outlives_comments_and_formatting_but_not_code(history, edited, verdict):
    history.write({"kernels/norm.py": KERNEL})
    history.record()
    history.write({"kernels/norm.py": edited})
    assert check()["verdict"] == verdict


def test_digest_is_the_same_on_every_python():
    assert digest.of_code("kernels/norm.py", KERNEL.encode()) == "caa2d5ce03df28d152360d04408df825"


def test_edit_voids_only_the_gates_that_it_reaches(changed):
    name = changed.record().name
    changed.write({"gates/placement/gate.py": "x = 1", "gates/report/junit.py": "x = 1"})
    found = check()
    assert found["recipe"] == "just gate-gpu-qwen35moe-mtp placement mutants --evidence .evidence"
    assert found["findings"]["placement"]["reason"] == f"changed since .evidence/{name}: gates/placement/gate.py"


@pytest.mark.parametrize(("requirements", "verdict"), [('"triton>=3.6", "rich"', "pass"), ('"triton>=3.9"', "fail")])
def test_only_torch_and_triton_count_in_pyproject(changed, requirements, verdict):
    changed.write({"pyproject.toml": '[project]\ndependencies = ["triton>=3.6"]'})
    changed.record()
    changed.write({"pyproject.toml": f"[project]\ndependencies = [{requirements}]"})
    assert check()["verdict"] == verdict


def test_interpreter_run_does_not_count(changed):
    changed.record(device=INTERPRETER)
    found = check()
    assert (found["verdict"], *found["ignored"].values()) == ("fail", "it ran in the interpreter")


def test_clause_skipped_for_want_of_a_gpu_does_not_count(changed):
    changed.record(extra=[Clause.not_run("graph_equals_eager", "no GPU", needs_gpu=True)])
    assert "graph_equals_eager did not run" in check()["findings"]["taps"]["reason"]


def test_clause_that_a_model_avoids_must_pass_on_another(changed):
    changed.record(extra=[NO_DRAFT], model="no draft")
    assert check()["verdict"] == "fail"
    changed.record(extra=[Clause.judged("draft_holds", 1, "")], model="with a draft")
    assert check()["verdict"] == "pass"


def test_clause_that_cannot_apply_to_the_default_run_is_named_but_not_asked_for(changed):
    changed.record(extra=[NO_DRAFT])
    found = check()
    assert found["verdict"] == "pass"
    assert "not applicable to the embedded model: draft_holds" in found["findings"]["taps"]["reason"]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"ctx": 64}, "-c"),
        ({"expert_cache": True}, "--expert-cache"),
    ],
)
def test_run_with_a_shortened_context_or_other_kernels_does_not_count(changed, flags, name):
    changed.record(**flags)
    assert f"ran with {name}" in check()["findings"]["taps"]["reason"]
    changed.record(gpu_memory=12 << 30, seed=1)
    assert check()["verdict"] == "pass"


def test_pass_does_not_outvote_a_failure(changed):
    changed.record()
    changed.record(["taps"], extra=[Clause.judged("exact", 1, "", Failure("z-0"))], model="full size")
    found = check()
    assert (found["verdict"], found["findings"]["taps"]["state"]) == ("fail", "fail")


@pytest.mark.parametrize(
    "damage", [lambda t: t[:200], lambda t: "[]", lambda t: t.replace('"format": 2', '"format": 3')]
)
def test_damaged_record_is_named_and_ignored(changed, damage):
    path = changed.record()
    path.write_text(damage(path.read_text()))
    found = check()
    assert (found["verdict"], list(found["ignored"])) == ("fail", [f".evidence/{path.name}"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_record_kept_elsewhere_and_saved_again(changed, tmp_path, encoding):
    path = changed.record(folder=tmp_path / "downloads")
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert check("--base", "main", path.parent)["verdict"] == "pass"


def test_copy_with_no_git_has_the_same_content(changed, tmp_path, monkeypatch):
    (changed.root / "kernels/link.py").symlink_to("norm.py")
    head = changed.commit()
    assert json.loads(changed.record().read_text()).items() >= {"commit": head, "dirty": False}.items()
    committed = content.of_commit(Repository(changed.root), head)
    shutil.rmtree(changed.root / ".git")
    monkeypatch.setenv("TAPGATE_COMMIT", head)
    found = json.loads(changed.record().read_text())
    assert (found["content"], found["commit"], found["dirty"]) == (committed.hash(), head, None)
    assert check("--json")["verdict"] == "pass"


def test_summary_keeps_a_file_name_as_text(changed):
    changed.write({"README.md": "edited"})
    summary = changed.record(model="a|b`<img>\n# c").with_suffix(".md").read_text()
    assert "| `model` | `a\\|b'<img>\\n# c` |" in summary
    assert "| `dirty` | `True` |" in summary and "| taps | 1 | 0 | 0 |" in summary


@pytest.mark.parametrize("base", ["absent", "--all"])
def test_unknown_base_is_bad_input(history, base):
    assert "is no commit" in check(f"--base={base}")["error"]
