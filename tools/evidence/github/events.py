"""Which commit an event of the GPU workflow is about. Only what GitHub itself states is believed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tapgate.model.errors import BadInput
from tapgate.tools.evidence.github.api import GitHub


@dataclass(frozen=True)
class Subject:
    """A commit of an open pull request into the default branch. It may no longer be the newest."""

    pull: int
    branch: str
    base: str
    commit: str
    may_run: bool  # on the GPU runner


def _subject(pull: Mapping[str, Any], commit: str, may_run: bool) -> Subject:
    return Subject(int(pull["number"]), pull["head"]["ref"], pull["base"]["sha"], commit, may_run)


def _pushed(github: GitHub, run: Mapping[str, Any], default_branch: str) -> Subject | None:
    """A branch of this repository may run, as only writers can push one. A fork's never runs on a push."""
    source = run["head_repository"]
    pulls = github.open_pulls(f"{source['owner']['login']}:{run['head_branch']}", default_branch)
    for pull in pulls:
        if (pull["head"]["repo"] or {}).get("full_name") == source["full_name"]:
            return _subject(pull, run["head_sha"], may_run=source["full_name"] == github.repository)
    return None


def _approved(github: GitHub, inputs: Mapping[str, str], default_branch: str) -> Subject:
    """GitHub lets only writers start a workflow by hand. They name the commit, so no later push can slip in."""
    number, commit = inputs["pull"].strip().removeprefix("#"), inputs["commit"].strip().lower()
    if not re.fullmatch("[0-9]{1,9}", number) or not re.fullmatch("[0-9a-f]{40}", commit):
        raise BadInput("give the pull request's number, and all 40 digits of the commit that you have reviewed")
    pull = github.pull(int(number))
    if pull["base"]["ref"] != default_branch:
        raise BadInput(f"pull request {number} is not into {default_branch}")
    return _subject(pull, commit, may_run=True)


def subject_of(github: GitHub, event: Mapping[str, Any]) -> Subject | None:
    """None if the pull request has been closed, or is into another branch, whose check would not be the same."""
    if "workflow_run" in event:
        return _pushed(github, event["workflow_run"], event["repository"]["default_branch"])
    if "inputs" in event:
        return _approved(github, event["inputs"], event["repository"]["default_branch"])
    raise BadInput("the event is neither workflow_run nor workflow_dispatch")
