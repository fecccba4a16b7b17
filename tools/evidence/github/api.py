"""The few calls that the label job makes to GitHub's REST API."""

import json
import urllib.request
from dataclasses import dataclass, field
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urlencode

from tapgate.model.errors import Absent

CONTEXT = "gpu-evidence"  # the name of the check on a commit
DESCRIPTION_LIMIT = 140
LOOK_BACK = 100  # workflow runs


@dataclass(frozen=True)
class GitHub:
    api: str
    repository: str
    token: str = field(repr=False)

    def _call(self, method: str, path: str, body: Any = None, *, optional: bool = False) -> Any:
        request = urllib.request.Request(
            f"{self.api}/repos/{self.repository}/{path}",
            None if body is None else json.dumps(body).encode(),
            {"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
            method=method,
        )
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                return json.loads(response.read() or "null")
        except HTTPError as error:
            if optional and error.code == 404:
                return None
            raise Absent(f"GitHub answered {method} {path} with {error.code} {error.reason}") from error
        except (URLError, TimeoutError) as error:
            raise Absent(f"GitHub did not answer {method} {path}: {error}") from error

    def pull(self, number: int) -> dict[str, Any]:
        return self._call("GET", f"pulls/{number}")

    def open_pulls(self, head: str, base: str) -> list[dict[str, Any]]:
        """`head` is `owner:branch`."""
        return self._call("GET", f"pulls?{urlencode({'state': 'open', 'head': head, 'base': base})}")

    def pushed_commits(self, branch: str) -> list[str]:
        """The latest heads of pull requests from branches of this name, also those that a rebase has replaced."""
        query = urlencode({"event": "pull_request", "branch": branch, "per_page": LOOK_BACK})
        return [run["head_sha"] for run in self._call("GET", f"actions/runs?{query}")["workflow_runs"]]

    def add_label(self, number: int, label: str) -> None:
        self._call("POST", f"issues/{number}/labels", {"labels": [label]})

    def remove_label(self, number: int, label: str) -> None:
        self._call("DELETE", f"issues/{number}/labels/{quote(label, safe='')}", optional=True)

    def status(self, commit: str) -> tuple[str, str] | None:
        """The state and description of our latest check on a commit."""
        statuses = self._call("GET", f"commits/{commit}/statuses?per_page=100", optional=True) or []
        return next(((s["state"], s["description"]) for s in statuses if s["context"] == CONTEXT), None)

    def set_status(self, commit: str, state: str, description: str, link: str | None) -> None:
        body = {"state": state, "context": CONTEXT, "description": description[:DESCRIPTION_LIMIT], "target_url": link}
        self._call("POST", f"statuses/{commit}", body)
