"""`manifest.json`: what a tap set holds, and where."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tapgate.refsets import limits
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import DeclaredPrecision, Info, Producer, op_precisions
from tapgate.refsets.steps import Step
from tapgate.refsets.store.jsonfile import check_keys, get, get_list, read_object
from tapgate.refsets.store.stored_steps import StoredStep, TokensIn, files_of, inside, read_steps

NAME = "manifest.json"
FORMAT = "tapgate-taps"
VERSION = 2  # the newest. A set that uses nothing of version 2 is written as version 1

_DECLARATIONS = ("model", "producer", "precision", "pairing", "layers", "conventions")
_KEYS = ("format", "version", *_DECLARATIONS, "steps", "files", "digest")


@dataclass(frozen=True)
class Checksum:
    """A file's length and hash."""

    bytes: int
    sha256: str


@dataclass
class Manifest:
    """A manifest written by hand may have no checksums and no digest."""

    info: Info
    entries: list[StoredStep] = field(default_factory=list)
    checksums: dict[str, Checksum] | None = None
    altered: bool = False  # the manifest carries a digest of itself that does not match

    @property
    def steps(self) -> list[Step]:
        return [entry.step for entry in self.entries]

    @property
    def identity(self) -> str:
        """Names this set by its content."""
        return _digest(self._document())

    def to_json(self) -> str:
        """The manifest with its digest, one step or file to a line."""
        lines = []
        for key, value in {**self._document(), "digest": self.identity}.items():
            text = json.dumps(value)
            if key == "steps":
                text = "[\n" + ",\n".join(f"    {json.dumps(step)}" for step in value) + "\n  ]"
            elif key == "files":
                text = "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"
            lines.append(f'  "{key}": {text}')
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def _document(self) -> dict[str, Any]:
        precision = self.info.precision
        newer = (
            precision.kv in ("fp8", "q4_0")
            or precision.accumulation
            or precision.ops
            or self.info.conventions
            or any(step.prefix_from is not None for step in self.steps)
        )
        return {
            "format": FORMAT,
            "version": 2 if newer else 1,
            **info_as_json(self.info),
            "steps": [_step_as_json(entry) for entry in self.entries],
            "files": {name: asdict(checksum) for name, checksum in (self.checksums or {}).items()},
        }


def info_as_json(info: Info) -> dict[str, Any]:
    """The manifest's declarations. Those of version 2 are left out unless they are used."""
    declared = info.precision
    newer = {"accumulation": declared.accumulation, "ops": [f"{pattern}={kind}" for pattern, kind in declared.ops]}
    precision = {"activations": declared.activations, "state": declared.state, "kv": declared.kv}
    used = {key: value for key, value in asdict(info).items() if key != "conventions" or value}
    return used | {"precision": precision | {key: value for key, value in newer.items() if value}}


def _step_as_json(entry: StoredStep) -> dict[str, Any]:
    fields = {key: value for key, value in vars(entry.step).items() if key != "prefix_from" or value is not None}
    return fields | {"files": entry.files, "same": entry.same}


def _digest(document: Mapping[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "digest"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_manifest(path: Path, tokens_in: TokensIn | None = None) -> Manifest:
    """Parse a manifest. `tokens_in` looks in a step's files for the tokens that the step leaves out."""
    document = read_object(path, limits.MANIFEST_BYTES)
    try:
        _check_version(document)
        check_keys(document, _KEYS)
        altered = "digest" in document and document["digest"] != _digest(document)
        checksums = _checksums(document)
        return Manifest(_info(document), read_steps(document, tokens_in), checksums, altered)
    except TapSetError as error:
        raise TapSetError(f"{path}: {error}") from None


def named_files(path: Path) -> list[str]:
    """The files that a manifest names, found without opening any of them."""
    document = read_object(path, limits.MANIFEST_BYTES)
    try:
        of_steps = [
            name for item in get_list(document, "steps", dict) or () for names in files_of(item) for name in names
        ]
        return list(dict.fromkeys([*of_steps, *(_checksums(document) or ())]))
    except TapSetError as error:
        raise TapSetError(f"{path}: {error}") from None


def _check_version(document: Mapping[str, Any]) -> None:
    if document.get("format", FORMAT) != FORMAT or "steps" not in document:
        raise TapSetError(f"not a tap set's manifest: it needs 'steps', and 'format' must be {FORMAT!r}")
    version = get(document, "version", int, 1)
    if version > VERSION:
        raise TapSetError(f"format version {version} is newer than this tapgate reads ({VERSION}): upgrade tapgate")
    if version < 1:
        raise TapSetError(f"there is no format version {version}")


def _info(document: Mapping[str, Any]) -> Info:
    producer, precision = get(document, "producer", dict, {}), get(document, "precision", dict, {})
    check_keys(producer, ("name", "build", "backend", "settings"))
    check_keys(precision, ("activations", "state", "kv", "accumulation", "ops"))
    return Info(
        model=get(document, "model", str),
        producer=Producer(
            get(producer, "name", str, "unknown"),
            get(producer, "build", str, ""),
            get(producer, "backend", str, ""),
            get(producer, "settings", dict, {}),
        ),
        precision=_precision(precision),
        pairing=get(document, "pairing", str),
        layers=get_list(document, "layers", int),
        conventions=get_list(document, "conventions", str) or (),
    )


def _precision(declared: Mapping[str, Any]) -> DeclaredPrecision:
    activations, state, kv, sums = (get(declared, key, str) for key in ("activations", "state", "kv", "accumulation"))
    return DeclaredPrecision(activations, state, kv, sums, op_precisions(get_list(declared, "ops", str)))


def _checksums(document: Mapping[str, Any]) -> dict[str, Checksum] | None:
    files = get(document, "files", dict)
    if files is None:
        return None
    checksums = {}
    for name in files:
        entry = get(files, inside(name), dict, {})
        size, sha256 = get(entry, "bytes", int), get(entry, "sha256", str)
        if size is None or sha256 is None:
            raise TapSetError(f"the file {name!r} needs 'bytes' and 'sha256'")
        checksums[name] = Checksum(size, sha256.lower())
    return checksums
