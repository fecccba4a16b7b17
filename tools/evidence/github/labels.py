"""A pull request's labels and check. Its commits are read as data, by the default branch's copy of this code."""

from collections.abc import Mapping
from dataclasses import dataclass

from tapgate.tools.evidence.change import Change, read_change
from tapgate.tools.evidence.check import check
from tapgate.tools.evidence.git import Repository
from tapgate.tools.evidence.github.api import GitHub
from tapgate.tools.evidence.github.events import Subject

NEEDS_GPU = "needs-gpu"
GPU_VERIFIED = "gpu-verified"


@dataclass(frozen=True)
class Decision:
    lines: list[str]
    run: list[str]  # the gates that the GPU runner may run on the subject's commit


def _verified(change: Change) -> str:
    return f"passed on a GPU at content {change.content.hash(change.needs)[:16]}: {' '.join(change.needs)}"


def _was_verified(github: GitHub, subject: Subject, change: Change) -> bool:
    """Whether this code passed at an earlier push. A runner's records are not in the tree, but its check remembers."""
    commits = dict.fromkeys([subject.commit, *github.pushed_commits(subject.branch)])
    return any(github.status(commit) == ("success", _verified(change)) for commit in commits)


def settle(
    github: GitHub, repository: Repository, subject: Subject, uploaded: Mapping[str, bytes], link: str | None
) -> Decision:
    """Bring the labels and the check in line with the evidence for the subject's commit."""
    repository.fetch(subject.base, subject.commit)
    change = read_change(repository, subject.base, subject.commit)
    coverage = check(change.needs, change.content, {**change.records, **uploaded})
    lines, lacking = coverage.lines(), coverage.lacking
    refuted = any(finding.state == "fail" for finding in coverage.findings.values())
    if lacking and not refuted and not uploaded and _was_verified(github, subject, change):
        lines, lacking = [_verified(change)], []

    label = NEEDS_GPU if lacking else GPU_VERIFIED if change.needs else None
    if lacking:
        github.set_status(subject.commit, "failure", f"run: {coverage.recipe}", link)
    else:
        github.set_status(subject.commit, "success", _verified(change) if label else "does not reach the GPU", link)

    now = github.pull(subject.pull)
    if now["head"]["sha"] != subject.commit:  # the labels speak of the newest commit, and its own event sets them
        return Decision([*lines, "this is not the newest commit: the labels are left alone, and nothing runs"], [])
    present = {entry["name"] for entry in now["labels"]}
    for stale in sorted(present & {NEEDS_GPU, GPU_VERIFIED} - {label}):
        github.remove_label(subject.pull, stale)
    if label and label not in present:
        github.add_label(subject.pull, label)
    if lacking and not subject.may_run:
        approval = f"gh workflow run gpu.yml -f pull={subject.pull} -f commit={subject.commit}"
        return Decision([*lines, f"or a maintainer reviews this commit, then runs: {approval}"], [])
    return Decision(lines, lacking)
