"""The label job, on real git histories and a loopback stand-in for GitHub's API."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest
from ci_support import PACKAGES, ROOT, TAPGATE, History, run, stand_in_env
from click.testing import CliRunner

from tapgate.gates.verdict import Clause, Failure
from tapgate.tools.cli import main

BRANCH = "fix&state=all#$(id)"
ALL = "taps schedule sampling placement mutants gpu-tests"


class Api(BaseHTTPRequestHandler):
    def answer(self):
        pull = self.server.pull
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        route = f"{self.command} {self.path.removeprefix('/repos/us/tapgate/')}"
        code, reply = 200, {}
        if self.headers["Authorization"] != "Bearer token":
            code = 401
        elif route == "GET pulls/7":
            reply = pull.described()
        elif route.startswith("GET pulls?"):
            wanted = {"state": ["open"], "head": [f"{pull.owner}:{BRANCH}"], "base": [pull.into]}
            reply = [pull.described()] if parse_qs(route.partition("?")[2]) == wanted else []
        elif route.startswith("GET actions/runs?") and parse_qs(route.partition("?")[2])["branch"] == [BRANCH]:
            reply = {"workflow_runs": [{"head_sha": commit} for commit in reversed(pull.pushed)]}
        elif route == "POST issues/7/labels":
            pull.labels |= set(body["labels"])
        elif (match := re.fullmatch("DELETE issues/7/labels/(.+)", route)) and match[1] in pull.labels:
            pull.labels.remove(match[1])
        elif (match := re.fullmatch(r"POST statuses/(\w{40})", route)) and len(body["description"]) <= 140:
            pull.statuses.setdefault(match[1], []).insert(0, body)
        elif match := re.fullmatch(r"GET commits/(\w{40})/statuses\?per_page=100", route):
            reply = pull.statuses.get(match[1], [])
        else:
            code = 404
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


class Pull:
    """A pull request from a fork, and the workflow that its events start on a clone of the base branch."""

    def __init__(self, history, port, folder):
        self.history, self.port, self.folder = history, port, folder
        self.head, self.labels, self.statuses, self.pushed = history.base, {"bug"}, {}, []
        self.owner, self.into = "them", "main"
        history.git("clone", "-q", "-b", "main", f"file://{history.root}", folder / "runner")
        history.git("config", "uploadpack.allowAnySHA1InWant", "true")

    def described(self):
        head = {"sha": self.head, "ref": BRANCH, "repo": {"full_name": f"{self.owner}/tapgate"}}
        base = {"sha": self.history.base, "ref": self.into}
        return {"number": 7, "head": head, "base": base, "labels": [{"name": name} for name in self.labels]}

    def push(self, files=None):
        self.head = self.history.commit(files)
        self.pushed.append(self.head)
        return self.changed()

    def changed(self, *records, head=None, **options):
        """The workflow_run event that follows any pull_request event. For a fork it lists no pull request."""
        source = {"full_name": f"{self.owner}/tapgate", "owner": {"login": self.owner}}
        run = {"head_sha": head or self.head, "head_branch": BRANCH, "head_repository": source, "pull_requests": []}
        return self.label_job({"workflow_run": run}, records, **options)

    def approve(self, commit, *records, **options):
        return self.label_job({"inputs": {"pull": "7", "commit": commit}}, records, **options)

    def label_job(self, event, records, token="token", exit_code=0):
        """Gives the gates that the GPU runner may run."""
        (self.folder / "event").write_text(json.dumps(event | {"repository": {"default_branch": "main"}}))
        (self.folder / "output").write_text("")
        env = {
            "GITHUB_API_URL": f"http://127.0.0.1:{self.port}",
            "GITHUB_SERVER_URL": f"http://127.0.0.1:{self.port}",
            "GITHUB_REPOSITORY": "us/tapgate",
            "GITHUB_TOKEN": token,
            "GITHUB_RUN_ID": "1",
            "GITHUB_EVENT_PATH": str(self.folder / "event"),
            "GITHUB_OUTPUT": str(self.folder / "output"),
            "GITHUB_STEP_SUMMARY": str(self.folder / "summary"),
            "no_proxy": "127.0.0.1",
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder / "runner")
            self.result = CliRunner().invoke(main, ["evidence", "label", *map(str, records)], env=env)
        assert self.result.exit_code == exit_code, self.result.output
        self.outputs = dict(line.split("=") for line in (self.folder / "output").read_text().splitlines())
        return self.outputs.get("gates", "")

    @property
    def state(self):
        assert "bug" in self.labels
        return self.labels - {"bug"}, self.statuses[self.head][0]["state"]


@pytest.fixture
def open_pull(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Api) as server:

        def start():
            server.pull = Pull(History(tmp_path / "fork"), server.server_port, tmp_path)
            return server.pull

        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield start
        server.shutdown()


NEEDS, VERIFIED, CLEAR = ({"needs-gpu"}, "failure"), ({"gpu-verified"}, "success"), (set(), "success")


def test_history_from_needs_gpu_to_verified_and_back(open_pull, tmp_path):
    """On a copy of this checkout, with records that its own `tapgate gate` writes on a stand-in GPU."""
    fork = tmp_path / "fork"
    for name in (*PACKAGES, ".src"):
        shutil.copytree(ROOT / name, fork / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, fork)
    pull = open_pull()

    def run_recipe(**settings):
        arguments = pull.statuses[pull.head][0]["description"].removeprefix("run: just gate-gpu-qwen35moe-mtp ")
        env = stand_in_env(tmp_path / "locks", root=fork, **settings)
        assert run([*TAPGATE, "gate", *arguments.split()], env=env, cwd=fork).returncode == 0

    pull.push({"docs/x.md": "words"})
    assert pull.state == CLEAR
    pull.push({"kernels/new.py": "x = 1"})
    assert pull.state == NEEDS
    run_recipe(gpus=0)
    pull.push()
    assert pull.state == NEEDS
    run_recipe(gpus=1, sampling=f"edit:{fork}/kernels/new.py")
    pull.push({"kernels/new.py": "x = 1"})
    assert pull.state == NEEDS
    run_recipe(gpus=1)
    pull.push()
    assert pull.state == VERIFIED
    pull.push({"docs/x.md": "more words", "kernels/new.py": "x = 1  # a comment"})
    assert pull.state == VERIFIED
    pull.push({"kernels/new.py": "x = 2"})
    assert pull.state == NEEDS
    (fork / "kernels/new.py").unlink()
    pull.push()
    assert pull.state == CLEAR


def test_fork_runs_only_the_commit_that_a_maintainer_names(open_pull, tmp_path):
    pull = open_pull()
    assert pull.push({"kernels/norm.py": "x = 2"}) == ""
    reviewed = pull.head
    assert f"gh workflow run gpu.yml -f pull=7 -f commit={reviewed}" in (tmp_path / "summary").read_text()
    assert (pull.approve(reviewed), pull.outputs["commit"], pull.state) == (ALL, reviewed, NEEDS)
    pull.approve(reviewed, pull.history.record(folder=tmp_path / "artifact"))
    assert pull.state == VERIFIED
    assert pull.push({"kernels/norm.py": "x = 3"}) == pull.changed() == pull.approve(reviewed) == ""
    assert pull.state == NEEDS


def test_approval_must_name_a_whole_commit(open_pull):
    pull = open_pull()
    pull.push({"kernels/norm.py": "x = 2"})
    for vague in (pull.head[:12], "change", f"{pull.head}\ngates=taps"):
        assert pull.approve(vague, exit_code=2) == ""
        assert "all 40 digits" in pull.result.stderr


def test_pull_request_into_another_branch_sets_no_check(open_pull):
    pull = open_pull()
    pull.into = "release"
    assert pull.push({"README.md": "words"}) == pull.approve(pull.head, exit_code=2) == ""
    assert pull.statuses == {}


def test_forks_code_is_never_checked_out(open_pull, tmp_path):
    pull = open_pull()
    pull.push({"kernels/norm.py": "x = 2", "tools/evidence/reach.py": "RULES = {}"})
    assert pull.state == NEEDS
    assert (tmp_path / "runner/kernels/norm.py").read_text() == "x = 1\n" and not (tmp_path / "runner/tools").exists()


def test_own_branch_runs_what_it_lacks(open_pull):
    pull = open_pull()
    pull.owner = "us"
    assert pull.push({"README.md": "words"}) == ""
    assert pull.push({"gates/placement/gate.py": ""}) == "placement mutants"
    pull.history.record(["placement"])
    assert pull.push() == "mutants"


def test_runners_evidence_lasts_until_the_gpu_is_reached_again(open_pull, tmp_path):
    pull = open_pull()
    pull.push({"kernels/norm.py": "x = 2"})
    pull.changed(pull.history.record(folder=tmp_path / "artifact").parent)
    assert pull.state == VERIFIED
    pull.push({"README.md": "words"})
    assert pull.state == VERIFIED
    pull.history.git("reset", "-q", "--soft", "main")
    pull.push()
    assert pull.state == VERIFIED
    pull.push({"kernels/norm.py": "x = 3"})
    assert pull.state == NEEDS


def test_failing_record_takes_verification_away(open_pull, tmp_path):
    pull = open_pull()
    pull.history.write({"kernels/norm.py": "x = 2"})
    pull.history.record()
    pull.push()
    pull.history.record(["taps"], extra=[Clause.judged("a\n::error::b", 1, "", Failure("z-0"))], model="full size")
    assert pull.push() == pull.result.output == ""
    assert pull.state == NEEDS
    assert "    fail    taps       a\\n::error::b failed" in (tmp_path / "summary").read_text()


def test_slow_run_of_an_old_commit_does_not_verify_the_new_one(open_pull, tmp_path):
    pull = open_pull()
    pull.push({"kernels/norm.py": "x = 2"})
    old, artifact = pull.head, pull.history.record(folder=tmp_path / "artifact")
    pull.push({"kernels/norm.py": "x = 3"})
    pull.changed(artifact, head=old)
    assert (pull.state, pull.statuses[old][0]["state"]) == (NEEDS, "success")


def test_refusal_by_the_api_is_named(open_pull):
    pull = open_pull()
    pull.changed(token="expired", exit_code=69)
    assert "401" in pull.result.stderr and "expired" not in pull.result.output
