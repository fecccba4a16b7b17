"""A checkpoint's tokenizer, chat template and sampling defaults, under the keys that they have in GGUF."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from tapgate.model.errors import BadInput
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.jsonfile import Json, contents, section
from tapgate.model.files.limits import MAX_TOKENS
from tapgate.model.files.mapping import map_file
from tapgate.model.messages import naming

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5  # tokenizer.ggml.token_type
_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}  # transformers' name, and GGUF's
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# The words of each pre-tokenizer's pattern. Qwen3.5 keeps combining marks with their letters.
_WORDS = {"qwen35": r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|", "qwen2": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"}


class CheckpointMetadata(Mapping[str, Any]):
    """Read when first used, because a real tokenizer.json is 20 MB."""

    def __init__(self, checkpoint: Checkpoint, vocab: int) -> None:
        self._checkpoint, self._vocab = checkpoint, vocab

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @cached_property
    def _values(self) -> dict[str, Any]:
        checkpoint = self._checkpoint
        settings, generation = checkpoint.read("tokenizer_config.json"), checkpoint.read("generation_config.json")
        values = {f"general.sampling.{key}": generation.get(name) for name, key in _SAMPLING.items()}
        values["tokenizer.chat_template"] = _chat_template(checkpoint, settings)
        if tokenizer := checkpoint.read("tokenizer.json"):
            with naming("tokenizer.json"):
                keys = _vocabulary(tokenizer, settings, self._vocab)
            keys |= _special_tokens(keys["tokens"], settings, checkpoint.config or {})
            values |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return {key: value for key, value in values.items() if value is not None}


def _chat_template(checkpoint: Checkpoint, settings: Json) -> Any:
    if not checkpoint.has("chat_template.jinja"):
        return settings.get("chat_template")
    with naming("chat_template.jinja"), map_file(checkpoint.folder / "chat_template.jinja") as data:
        return contents(data).decode("utf-8-sig", errors="replace")


def _vocabulary(tokenizer: Json, settings: Json, size: int) -> dict[str, Any]:
    """Padded to the model's vocabulary, as llama.cpp's converter pads it."""
    model = section(tokenizer, "model")
    if model.get("type", "BPE") != "BPE":
        raise BadInput("only BPE tokenizers are supported")
    listed = [(token, text, NORMAL) for text, token in section(model, "vocab").items()]
    listed += _added_tokens(tokenizer, settings)
    end = min(size + len(listed), MAX_TOKENS)
    if size > MAX_TOKENS or any(type(token) is not int or not 0 <= token < end for token, _, _ in listed):
        raise BadInput(f"a token's id lies outside the model's vocabulary, or past the limit of {MAX_TOKENS:,}")
    size = max([size, *(token + 1 for token, _, _ in listed)])
    tokens, types = [f"[PAD{token}]" for token in range(size)], [UNUSED] * size
    for token, text, kind in listed:
        tokens[token], types[token] = text, kind
    merges = [_merge(merge) for merge in _list(model, "merges")]
    try:
        "".join(tokens + merges).encode()
    except UnicodeEncodeError:
        raise BadInput("a token holds a lone surrogate, which is not text") from None
    return {"model": "gpt2", "pre": _pre_tokenizer(tokenizer), "tokens": tokens, "token_type": types, "merges": merges}


def _list(document: Json, key: str) -> list[Any]:
    value = document.get(key) or []
    if not isinstance(value, list):
        raise BadInput(f"{key} must be a list")
    return value


def _added_tokens(tokenizer: Json, settings: Json) -> Iterator[tuple[Any, str, int]]:
    """transformers also takes those that only tokenizer_config.json lists."""
    decoder = section(settings, "added_tokens_decoder")
    more = [section(decoder, key) | {"id": int(key)} for key in decoder if key.isdecimal() and len(key) < 10]
    for added in (*_list(tokenizer, "added_tokens"), *more):
        match added:
            case {"id": token, "content": str(text)}:
                yield token, text, CONTROL if added.get("special") else USER_DEFINED
            case _:
                raise BadInput("an added token lacks its id or its content")


def _merge(merge: Any) -> str:
    match merge:
        case str():
            return merge
        case [str(left), str(right)]:
            return f"{left} {right}"
    raise BadInput("a merge is not a pair of tokens")


def _pre_tokenizer(tokenizer: Json) -> str | None:
    """llama.cpp's name for the pattern that splits the text, if it is one of Qwen's."""
    for step in _list(section(tokenizer, "pre_tokenizer"), "pretokenizers"):
        match step:
            case {"pattern": {"Regex": str(pattern)}}:
                return next((name for name, words in _WORDS.items() if words in pattern), None)
    return None


def _special_tokens(tokens: list[str], settings: Json, config: Json) -> dict[str, Any]:
    """As in the converter, tokenizer_config.json outranks config.json."""
    keys: dict[str, Any] = {"add_bos_token": settings.get("add_bos_token") is True}
    for theirs, ours in _ROLES.items():
        text = settings.get(f"{theirs}_token")
        text = text.get("content") if isinstance(text, dict) else text
        token = tokens.index(text) if text in tokens else config.get(f"{theirs}_token_id")
        keys[f"{ours}_token_id"] = token if type(token) is int else None
    return keys
