"""A change: what differs between a base and a commit or the working tree."""

from dataclasses import dataclass

from tapgate.tools.evidence import content
from tapgate.tools.evidence.check import read_records
from tapgate.tools.evidence.git import Repository
from tapgate.tools.evidence.reach import gates_needed
from tapgate.tools.evidence.record import FOLDER


@dataclass(frozen=True)
class Change:
    content: content.Content  # as it is after the change
    files: list[str]  # the changed files that reach the GPU
    records: dict[str, bytes]  # those kept in the tree

    @property
    def needs(self) -> list[str]:
        return gates_needed(self.files)


def _is_record(path: str) -> bool:
    return path.rpartition("/")[0] == FOLDER and path.endswith(".json")


def read_change(repository: Repository, base: str | None, head: str | None) -> Change:
    """`head` None is the working tree. `base` None makes every file new, and with the working tree needs no git."""
    before = content.Content({})
    if base is not None:
        before = content.of_commit(repository, repository.fork_point(base, head or "HEAD"))
    if head is None:
        after, folder = content.of_folder(repository.root), repository.root / FOLDER
        found = read_records([folder]) if folder.is_dir() else {}
        records = {f"{FOLDER}/{name.rpartition('/')[2]}": data for name, data in found.items()}
    else:
        after, records = content.of_commit(repository, head), repository.files(head, _is_record)
    return Change(after, content.differences(before.digests, after.digests), records)
