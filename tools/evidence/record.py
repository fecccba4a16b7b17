"""Writing the record of a gate run."""

import hashlib
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from tapgate.gates.report import Report
from tapgate.gates.report.text import flatten, printable, to_json
from tapgate.model.device import Device
from tapgate.model.errors import BadInput, TapgateError
from tapgate.tools.evidence import content
from tapgate.tools.evidence.git import Repository

FORMAT = 2  # 1 differs only in its digests, which are of a file's bytes
FOLDER = ".evidence"
_FLAG_KEYS = {"gpu_memory": "room", "host_memory": "host_room"}  # their released keys
CHECKOUT = Path(__file__).resolve().parents[2]  # of the code that is running, wherever it was started from


def _revision(root: Path) -> dict[str, Any]:
    """The commit, and whether the tree differs from it. A copy with no .git can be told its commit."""
    if (root / ".git").exists():
        with suppress(TapgateError):
            repository = Repository(root)
            changes = repository.text("status", "--porcelain", "--", ".", f":!{FOLDER}")
            return {"commit": repository.commit("HEAD"), "dirty": bool(changes)}
    return {"commit": os.environ.get("TAPGATE_COMMIT"), "dirty": None}


def _driver(device: Device) -> str | None:
    if device.is_gpu:
        with suppress(OSError, subprocess.SubprocessError, IndexError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            return subprocess.check_output(query, text=True, timeout=20).split()[0]
        with suppress(OSError, IndexError):
            return re.findall(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text())[0]
    return None


def code_span(text: object) -> str:
    """Markdown that shows `text` as it is, in a table too."""
    return "`" + printable(str(text)).replace("`", "'").replace("|", "\\|") + "`"


def summary(record: dict[str, Any]) -> str:
    """The record in Markdown, for a pull request."""
    lines = [
        f"### tapgate: {record['verdict']} on {code_span(record['card'] or 'the interpreter, which is no evidence')}",
        "",
    ]
    lines += ["| Gate | Passed | Failed | Not run |", "|---|---|---|---|"]
    for gate, clauses in record["gates"].items():
        counts = [str(sum(c["verdict"] == verdict for c in clauses)) for verdict in ("pass", "fail", "not_run")]
        lines.append(f"| {gate} | {' | '.join(counts)} |")
    lines.append("")
    for clause in (c for clauses in record["gates"].values() for c in clauses if c["verdict"] != "pass"):
        lines.append(f"- **{clause['verdict']}** {code_span(clause['name'])}: {code_span(clause['detail'])}")
    facts = {key: value for key, value in record.items() if key not in ("format", "verdict", "gates", "files")}
    lines += ["", "<details><summary>What ran</summary>", "", "| | |", "|---|---|"]
    lines += [f"| {code_span(key)} | {code_span(value)} |" for key, value in flatten(facts).items()]
    return "\n".join([*lines, "", "</details>", ""])


class RecordWriter:
    """Made before the gates run, so that an edit during the run cannot pass for tested."""

    def __init__(self, folder: Path) -> None:
        if not (CHECKOUT / "pyproject.toml").is_file():
            raise BadInput("--evidence needs tapgate to run from a checkout, and this one is installed from a wheel")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.content = content.of_folder(CHECKOUT)
        self.revision = _revision(CHECKOUT)

    def write(self, report: Report, flags: dict[str, Any], embedded: bool) -> Path:
        """Write the record and its summary. `flags` are those that the user set; `embedded` is for model and set."""
        record = {
            "format": FORMAT,
            "verdict": report.verdict,
            "content": self.content.hash(),
            **self.revision,
            "edited_during_run": bool(content.differences(self.content.digests, content.of_folder(CHECKOUT).digests)),
            "device": report.device.name,
            "card": report.device.description if report.device.is_gpu else None,
            "driver": _driver(report.device),
            **report.provenance,
            "flags": {_FLAG_KEYS.get(flag, flag): value for flag, value in flags.items()},
            "default_inputs": embedded and not flags,
            "gates": {
                result.gate: [
                    {
                        "name": clause.name,
                        "verdict": clause.verdict,
                        "needs_card": clause.needs_card,
                        "detail": clause.failure.message if clause.failure else clause.detail,
                    }
                    for clause in result.clauses
                ]
                for result in report.results
            },
            "files": self.content.digests,
        }
        # The same run made again takes the same name, and so replaces the older record.
        run = to_json([record.get(key) for key in ("card", "model", "refset", "flags")] + list(record["gates"]))
        path = self.folder / f"{record['content'][:12]}-{hashlib.sha256(run.encode()).hexdigest()[:8]}.json"
        path.with_suffix(".md").write_text(summary(record), encoding="utf-8")
        staged = path.with_suffix(".partial")
        staged.write_text(to_json(record) + "\n", encoding="utf-8")
        return staged.replace(path)
