"""What a run was made of."""

import platform
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tapgate.model.file import ModelFile

LIBRARIES = ("tapgate", "torch", "triton", "numpy", "gguf")


def versions() -> dict[str, str]:
    from importlib import metadata

    found = {}
    for name in LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    if cuda := getattr(sys.modules.get("torch.version"), "cuda", None):
        found["cuda"] = cuda
    return found | {"python": platform.python_version()}


def _refset(folder: Path, model: str) -> dict[str, Any]:
    """From the manifest alone: the gate that reads the set checks its hashes."""
    from tapgate.refsets.store.manifest import NAME, read_manifest
    from tapgate.refsets.store.verify import check_model, verify_set

    manifest = read_manifest(folder / NAME) if (folder / NAME).is_file() else verify_set(folder)
    check_model(manifest, folder, model)
    producer = manifest.info.producer
    made_by = " ".join(filter(None, (producer.name, producer.build, producer.backend)))
    return {"folder": folder.resolve().name, "identity": manifest.identity, "producer": made_by}


def provenance(model: "ModelFile", refset: Path | None = None) -> dict[str, Any]:
    """The command, the time, the model, the set and the library versions."""
    spec, identity = model.spec, model.identity()
    return {
        "command": shlex.join(["tapgate", *sys.argv[1:]]),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": {
            "file": Path(model.path).name,
            "identity": identity,
            "architecture": spec.architecture,
            "layers": spec.layers,
            "draft": spec.has_draft,
        },
        "refset": _refset(refset, identity) if refset else None,
        "versions": versions(),
    }
