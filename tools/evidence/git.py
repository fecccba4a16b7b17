"""Reading a repository. Nothing here checks a revision out, so none of its code can run."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tapgate.model.errors import Absent, BadInput


@dataclass(frozen=True)
class Repository:
    root: Path

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        try:
            done = subprocess.run(["git", "-C", self.root, *arguments], input=stdin, capture_output=True)
        except FileNotFoundError as error:
            raise Absent("git is not installed") from error
        if done.returncode:
            raise BadInput(f"git {arguments[0]}: {os.fsdecode(done.stderr).strip() or 'failed'}")
        return done.stdout

    def text(self, *arguments: str) -> str:
        return os.fsdecode(self.run(*arguments)).rstrip("\n")

    def commit(self, revision: str) -> str:
        try:
            return self.text("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except BadInput as error:
            raise BadInput(f"{revision!r} is no commit of this repository: fetch it first") from error

    def fetch(self, *commits: str) -> None:
        self.run("fetch", "--no-tags", "--no-recurse-submodules", "--end-of-options", "origin", *commits)

    def fork_point(self, base: str, head: str) -> str:
        """Where `head` left `base`. What `base` has gained since is no part of the change."""
        commits = self.commit(base), self.commit(head)
        try:
            return self.text("merge-base", *commits)
        except BadInput as error:
            raise BadInput(
                f"{base} and {head} share no history: a shallow clone needs `git fetch --unshallow`"
            ) from error

    def files(self, revision: str, wanted: Callable[[str], object]) -> dict[str, bytes]:
        """The contents of the wanted files at a revision."""
        blobs = {}
        for line in self.run("ls-tree", "-rz", "--full-tree", self.commit(revision)).split(b"\0")[:-1]:
            entry, _, name = line.partition(b"\t")
            _, kind, blob = entry.split()
            if kind == b"blob" and wanted(os.fsdecode(name)):
                blobs[os.fsdecode(name)] = blob
        stream = self.run("cat-file", "--batch", stdin=b"".join(blob + b"\n" for blob in blobs.values()))
        contents, at = {}, 0
        for path in blobs:
            start = stream.index(b"\n", at) + 1
            end = start + int(stream[at:start].split()[2])
            contents[path], at = stream[start:end], end + 1
        return contents
