"""What a run was made of."""

import platform
import shlex
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tapgate.model.file import ModelFile

LIBRARIES = ("tapgate", "torch", "triton", "numpy", "gguf")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def provenance(model: "ModelFile", refset: Path | None = None) -> dict[str, Any]:
    """The command, the time, the model, the set and the library versions."""
    spec = model.spec
    return {
        "command": shlex.join(["tapgate", *sys.argv[1:]]),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": {
            "file": Path(model.path).name,
            "identity": model.identity(),
            "architecture": spec.architecture,
            "layers": spec.layers,
            "draft": spec.has_draft,
        },
        "refset": {"folder": refset.resolve().name} if refset else None,
        "versions": versions(),
    }
