"""`-hf REPO[:QUANT]`: find a model in a Hugging Face repository, and download it into the usual cache."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tapgate.model.errors import Absent, BadInput
from tapgate.model.files.gguf.shards import SHARD_NAME
from tapgate.model.messages import shown
from tapgate.tools.cli.console import notice

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_DRAFT = "(mtp|dflash|eagle3|dspark)-"
_COMPANION = re.compile(f"mmproj|imatrix|^{_DRAFT}", re.IGNORECASE)
_REFUSED = (401, 403, 404)
_LISTED = 12


def _models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, by its path without the shard number and extension."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(file).name):
            shard = SHARD_NAME.fullmatch(file)
            models.setdefault(shard["stem"] if shard else file[: -len(".gguf")], []).append(file)
    return models


def _ending_in(quant: str, names: Iterable[str]) -> list[str]:
    """`Q4_K_M` finds `UD-Q4_K_M` only if there is no other."""
    ending = re.compile(rf"(?:^|[-./_]){re.escape(quant)}$", re.IGNORECASE)
    found = [name for name in names if ending.search(name)]
    return [name for name in found if not name.lower().endswith(f"ud-{quant.lower()}")] or found


def _without_drafts(names: list[str]) -> list[str]:
    """llama.cpp also leaves out a name with a draft's keyword in its middle. We take one if there is no other."""
    return [name for name in names if not re.search(_DRAFT, PurePosixPath(name).name)] or names


def choose(repo: str, files: Iterable[str], quant: str) -> list[str]:
    """The files of the one model whose name ends in `quant`. With no `quant`, those that llama.cpp would take."""
    models = _models(files)
    if not models:
        raise BadInput(f"{repo} holds no GGUF model")
    if not quant:
        names = _without_drafts(list(models))
        preferred = [name for default in DEFAULT_QUANTS for name in _ending_in(default, names)]
        return models[(preferred or names)[0]]
    quant = quant.removesuffix(".gguf")
    found = _without_drafts(_ending_in(quant, models))
    if len(found) != 1:
        names = list(found or models)
        listing = ", ".join(map(shown, names[:_LISTED])) + (", ..." if len(names) > _LISTED else "")
        problem = "several models that end" if found else "no model that ends"
        raise BadInput(f"{repo} has {problem} in {quant}; after the colon, give the end of one of: {listing}")
    return models[found[0]]


def _cached(repo: str, quant: str) -> Path | None:
    """The model as it was last downloaded."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    for snapshot in sorted(folder.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True):
        files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        try:
            return snapshot / choose(repo, files, quant)[0]
        except BadInput:
            continue
    return None


def download(name: str) -> Path:
    """The path of the model, or of its first shard. Without a connection, a model in the cache is used."""
    try:
        import huggingface_hub
        from huggingface_hub.errors import HFValidationError
    except ImportError:
        raise Absent("-hf needs huggingface_hub: pip install 'tapgate[hf]'") from None
    repo, _, quant = name.partition(":")
    try:
        files = choose(repo, huggingface_hub.list_repo_files(repo), quant)
        notice(f"fetching {shown(files[0])} from {repo}" + (f", in {len(files)} shards" if len(files) > 1 else ""))
        paths = [Path(huggingface_hub.hf_hub_download(repo, file)) for file in files]
    except BadInput:
        raise
    except HFValidationError:
        raise BadInput(f"-hf takes OWNER/NAME[:QUANT], not {name!r}") from None
    except Exception as error:  # the HTTP library, and so the types of its errors, differ between versions
        if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
            raise  # the cache cannot be written
        if getattr(getattr(error, "response", None), "status_code", None) in _REFUSED:
            raise BadInput(f"{repo} does not exist, or is private or gated and needs a token in HF_TOKEN") from None
        cause = shown(next(iter(str(error).splitlines()), type(error).__name__), 200)
        if cached := _cached(repo, quant):
            notice(f"cannot reach Hugging Face ({cause}); using {shown(cached.name)} from the cache")
            return cached
        raise Absent(f"cannot download {name}, and it is not in the cache: {cause}") from None
    return paths[0]
