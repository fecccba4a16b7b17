"""Whether records show the needed gates passing, on a GPU, on the code as it is now."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tapgate.gates.verdict import Clause
from tapgate.model.errors import BadInput
from tapgate.model.messages import some_of
from tapgate.tools.evidence.content import Content, differences
from tapgate.tools.evidence.record import FOLDER, FORMAT

RECIPE = "just gate-gpu-qwen35moe-mtp"
# Settings that can leave a gate less to check, or put other kernels in place of the default ones.
NARROWING = {
    "ctx": "-c",
    "parallel": "--parallel",
    "depth": "--mtp",
    "expert_cache": "--expert-cache",
}


@dataclass(frozen=True)
class Record:
    """The part of a record that decides."""

    name: str
    gpu: str
    default_inputs: bool
    narrowed_by: Sequence[str]
    gates: Mapping[str, Sequence[Clause]]
    changed: Mapping[str, Sequence[str]]  # for each gate, the files that reach it and have changed since


@dataclass(frozen=True)
class GateEvidence:
    """What the records say of one gate. `state` is pass, fail or missing."""

    state: str
    reason: str


@dataclass(frozen=True)
class Coverage:
    findings: dict[str, GateEvidence]  # for each needed gate
    ignored: dict[str, str]  # records that do not count, and why

    @property
    def lacking(self) -> list[str]:
        return [gate for gate, finding in self.findings.items() if finding.state != "pass"]

    @property
    def recipe(self) -> str | None:
        return f"{RECIPE} {' '.join(self.lacking)} --evidence {FOLDER}" if self.lacking else None

    def lines(self) -> list[str]:
        if not self.findings:
            return ["this change does not reach the GPU: no evidence is needed"]
        lines = [f"{finding.state:7} {gate:9}  {finding.reason}" for gate, finding in self.findings.items()]
        if self.lacking:
            lines += [f"ignored {name}: {reason}" for name, reason in self.ignored.items()]
            lines.append(f"on a GPU, run: {self.recipe}")
        return lines


def read_records(places: Iterable[Path]) -> dict[str, bytes]:
    """The records in files and folders, by name."""
    files = [file for place in places for file in (sorted(place.glob("*.json")) if place.is_dir() else [place])]
    return {str(file): file.read_bytes() for file in files}


def _admit(name: str, data: bytes, content: Content) -> Record:
    """The record, if it is of a GPU run and still speaks for one of its gates."""
    try:
        found = json.loads(data)
        if found["format"] not in (1, FORMAT):
            raise BadInput(f"its format is {found['format']!r}, and this tapgate reads 1 and {FORMAT}")
        if not (found["card"] and found["device"].startswith("cuda")):
            raise BadInput("it ran in the interpreter")
        if found["edited_during_run"]:
            raise BadInput("files were edited while it ran")
        gates = {
            gate: [Clause(str(c["name"]), c["verdict"], str(c["detail"]), None, c["needs_card"]) for c in clauses]
            for gate, clauses in found["gates"].items()
        }
        now = content.byte_digests if found["format"] == 1 else content.digests
        changed = {gate: differences(found["files"], now, [gate]) for gate in gates}
        if changed and all(changed.values()):
            raise BadInput(f"changed since the run: {some_of(differences(found['files'], now, gates))}")
        narrowed_by = [flag for key, flag in NARROWING.items() if key in found["flags"]]
        return Record(name, str(found["card"]), found["default_inputs"] is True, narrowed_by, gates, changed)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"it is not a whole record ({type(error).__name__}: {error})") from error


def _finding(gate: str, records: list[Record]) -> GateEvidence:
    runs = [(record, record.gates[gate]) for record in records if gate in record.gates and not record.changed[gate]]
    for record, clauses in runs:  # a pass on one model does not outvote a failure on another
        if failed := [clause.name for clause in clauses if clause.verdict not in ("pass", "not_run")]:
            return GateEvidence("fail", f"{some_of(failed)} failed in {record.name}")
    finding = GateEvidence("missing", "no record of a GPU run on this code")
    if stale := next((record for record in records if record.changed.get(gate)), None):
        finding = GateEvidence("missing", f"changed since {stale.name}: {some_of(stale.changed[gate])}")
    if narrowed := next((record for record, _ in runs if record.narrowed_by), None):
        finding = GateEvidence(
            "missing", f"{narrowed.name} ran with {some_of(narrowed.narrowed_by)}, which can change a gate"
        )
    runs = [(record, clauses) for record, clauses in runs if not record.narrowed_by]
    passed = {clause.name for _, clauses in runs for clause in clauses if clause.verdict == "pass"}
    for record, clauses in runs:
        unrun = [clause for clause in clauses if clause.name not in passed]
        # A clause that does not apply to the default run can be asked of no one. Any other must pass somewhere.
        skipped = [clause.name for clause in unrun if clause.needs_card or not record.default_inputs]
        if skipped or len(unrun) == len(clauses):
            finding = GateEvidence("missing", f"{some_of(skipped) or 'every clause'} did not run in {record.name}")
            continue
        aside = f"; not applicable to the embedded model: {some_of([c.name for c in unrun])}" if unrun else ""
        return GateEvidence("pass", f"{len(clauses) - len(unrun)} clauses on {record.gpu} in {record.name}{aside}")
    return finding


def check(needed: Sequence[str], content: Content, records: Mapping[str, bytes]) -> Coverage:
    admitted, ignored = [], {}
    for name, data in records.items():
        try:
            admitted.append(_admit(name, data, content))
        except BadInput as error:
            ignored[name] = str(error)
    return Coverage({gate: _finding(gate, admitted) for gate in needed}, ignored)
