"""A pull request's labels and check. Its commits are read as data, by the base branch's copy of this code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tapgate.tools.evidence import content
from tapgate.tools.evidence.change import Change, read_change
from tapgate.tools.evidence.check import check
from tapgate.tools.evidence.git import Repository
from tapgate.tools.evidence.github import GitHub

NEEDS_GPU = "needs-gpu"
GPU_VERIFIED = "gpu-verified"
RUN_GPU = "run-gpu"  # a maintainer's leave to run a fork's commit on the GPU runner
LOOK_BACK = 50  # commits


@dataclass(frozen=True)
class Decision:
    lines: list[str]
    run: list[str]  # the gates that the GPU runner may run on the event's commit


def _verified(change: Change) -> str:
    return f"passed on a GPU at content {content.content_hash(change.content)[:16]}: {' '.join(change.needs)}"


def _was_verified(github: GitHub, repository: Repository, event: Mapping[str, Any], change: Change) -> bool:
    """Whether this content passed at an earlier push. A runner's records are not in the tree; its check remembers."""
    pull = event["pull_request"]
    span = f"{repository.commit(pull['base']['sha'])}..{repository.commit(pull['head']['sha'])}"
    commits = repository.text("rev-list", f"--max-count={LOOK_BACK}", span).split()
    if event["action"] == "synchronize" and event["before"] not in commits:  # a rebase or an amend
        commits.append(event["before"])
    return any(github.status(commit) == ("success", _verified(change)) for commit in commits)


def _may_run(github: GitHub, event: Mapping[str, Any]) -> bool:
    """A branch of this repository runs when it is pushed. A fork runs on the event of a maintainer's label alone."""
    if event["action"] == "labeled":
        return event["label"]["name"] == RUN_GPU and github.can_write(event["sender"]["login"])
    head = event["pull_request"]["head"]
    return event["action"] != "edited" and (head["repo"] or {}).get("full_name") == github.repository


def settle(
    github: GitHub, repository: Repository, event: Mapping[str, Any], uploaded: Mapping[str, bytes], link: str | None
) -> Decision:
    """Bring the labels and the check in line with the evidence for the event's commit."""
    pull = event["pull_request"]
    number, head = int(pull["number"]), repository.commit(pull["head"]["sha"])
    change = read_change(repository, pull["base"]["sha"], head)
    outcome = check(change.needs, change.content, {**change.records, **uploaded})
    lines, lacking = outcome.lines(), outcome.lacking
    refuted = any(finding.state == "fail" for finding in outcome.findings.values())
    if lacking and not refuted and not uploaded and _was_verified(github, repository, event, change):
        lines, lacking = [_verified(change)], []

    label = NEEDS_GPU if lacking else GPU_VERIFIED if change.needs else None
    if lacking:
        github.set_status(head, "failure", f"run: {outcome.recipe}", link)
    else:
        github.set_status(head, "success", _verified(change) if label else "does not reach the GPU", link)

    now = github.pull(number)
    if now["head"]["sha"] != head:  # the labels speak of the newest commit, and its own event sets them
        return Decision([*lines, "a newer commit has been pushed: the labels are left alone"], [])
    present = {entry["name"] for entry in now["labels"]}
    for stale in sorted(present & {NEEDS_GPU, GPU_VERIFIED, RUN_GPU} - {label}):
        github.remove_label(number, stale)
    if label and label not in present:
        github.add_label(number, label)
    return Decision(lines, lacking if lacking and _may_run(github, event) else [])
