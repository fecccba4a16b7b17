"""What actionlint and zizmor do not check: who may write, and whose code they run."""

import pytest
import yaml
from ci_support import ROOT

WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github/workflows").glob("*.yml")}
JOBS = {name: (flow, job) for flow in WORKFLOWS.values() for name, job in flow["jobs"].items()}
ACTION = yaml.safe_load((ROOT / ".github/actions/label/action.yml").read_text())
ON = True  # YAML reads the key `on` so


def can_write(flow, job):
    return "write" in job.get("permissions", flow["permissions"]).values()


@pytest.mark.parametrize("name", [name for name, (flow, job) in JOBS.items() if can_write(flow, job)])
def test_job_that_can_write_runs_only_the_default_branch(name):
    flow, job = JOBS[name]
    assert list(flow[ON]) == ["workflow_run", "workflow_dispatch"] and job["runs-on"] == "ubuntu-latest"
    for step in job["steps"]:
        assert "run" not in step and not {"ref", "repository"} & step.get("with", {}).keys()


def test_no_expression_enters_a_shell():
    steps = [step for _, job in JOBS.values() for step in job["steps"]] + ACTION["runs"]["steps"]
    scripts = [step["run"] for step in steps if "run" in step]
    assert len(scripts) == 4 and not any("${{" in script for script in scripts)


def test_gpu_job_runs_the_approved_commit_and_cannot_write():
    flow, job = JOBS["gpu"]
    assert not can_write(flow, job) and "needs.label.outputs.gates != ''" in job["if"]
    assert job["steps"][0]["with"] == {"ref": "${{ needs.label.outputs.commit }}", "persist-credentials": False}


def test_only_the_gpu_job_asks_for_our_runner():
    assert [name for name, (_, job) in JOBS.items() if job["runs-on"] != "ubuntu-latest"] == ["gpu"]


def test_gpu_workflow_follows_every_push_and_uses_nothing_that_github_blocks():
    signal = WORKFLOWS["pull-request"]
    assert WORKFLOWS["gpu"][ON]["workflow_run"]["workflows"] == [signal["name"]]
    assert {"opened", "reopened", "synchronize"} <= set(signal[ON]["pull_request"]["types"])
    assert not any("pull_request_target" in flow[ON] for flow in WORKFLOWS.values())


def test_artifacts_come_only_from_the_gpu_job_of_the_same_run():
    steps = [step for _, job in JOBS.values() for step in job["steps"] if "download-artifact" in step.get("uses", "")]
    assert [step["with"] for step in steps] == [{"name": "gpu-results", "path": "${{ runner.temp }}/results"}]


def test_every_pull_request_runs_ci():
    assert WORKFLOWS["ci"][ON]["pull_request"] is None
    assert JOBS["cpu"][1]["steps"][-1]["run"] == ".ci/run"
