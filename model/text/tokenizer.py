"""Text to tokens and back, from the vocabulary in a GGUF header, with llama.cpp's ids."""

import codecs
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from tapgate.model.errors import BadInput

_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    "qwen35": rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACE}",
    "qwen2": rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}",
}

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # tokenizer.ggml.token_type
_LITERAL = (_UNKNOWN, _CONTROL, _USER_DEFINED)  # matched whole in the text, and stored without byte escapes
_END_TEXTS = ("<|endoftext|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")


def _byte_alphabet() -> dict[str, int]:
    """The character that stands for each byte: itself if it prints, else the next one from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTES = _byte_alphabet()


class Tokenizer:
    """A file's byte-level BPE. Special tokens in the text are read as tokens, as llama.cpp reads them."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self._tokens: list[str] = list(metadata.get("tokenizer.ggml.tokens", ()))
        self._types = [int(kind) for kind in metadata.get("tokenizer.ggml.token_type", ())]
        self._types += [_NORMAL] * (len(self._tokens) - len(self._types))

    def encode(self, text: str) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise BadInput(f"the text is not valid UTF-8 at character {error.start + 1}") from None
        tokens: list[int] = self._bpe.encode(text, add_special_tokens=False).ids
        if b"".join(map(self._spelling, tokens)) != data:
            raise BadInput("the file's vocabulary cannot spell this text, because it lacks some bytes: use --tokens")
        first = self.special("bos") if self._metadata.get("tokenizer.ggml.add_bos_token") else None
        return tokens if first is None or not tokens or tokens[0] == first else [first, *tokens]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Padding of the vocabulary has none."""
        if token >= len(self._tokens) or self._types[token] == _UNUSED:
            return b""
        return self._spelling(token)

    def special(self, role: str) -> int | None:
        """The token that the header names for a role, such as "bos" or "eos"."""
        token = self._metadata.get(f"tokenizer.ggml.{role}_token_id")
        return token if isinstance(token, int) and 0 <= token < len(self._tokens) else None

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end a text."""
        declared = [self.special(role) for role in ("eos", "eot", "eom")]
        known = [self._ids.get(text) for text in _END_TEXTS]
        return tuple(sorted({token for token in declared + known if token is not None}))

    def _spelling(self, token: int) -> bytes:
        text = self._tokens[token]
        if self._types[token] in _LITERAL or not all(char in _BYTES for char in text):
            return text.encode()
        return bytes(_BYTES[char] for char in text)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self._tokens)}

    @cached_property
    def _bpe(self) -> tokenizers.Tokenizer:
        kind, split = (self._metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
        if kind != "gpt2" or not isinstance(split, str) or split not in _SPLITS:
            raise BadInput(
                f"the file's tokenizer is {kind!r} with pre-tokenizer {split!r}; text needs 'gpt2' with "
                f"{' or '.join(map(repr, _SPLITS))}: use --tokens"
            )
        pairs = (merge.partition(" ") for merge in self._metadata.get("tokenizer.ggml.merges", ()))
        ids = self._ids
        merges = [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
        bpe.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_SPLITS[split]), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        literal = [text for text, kind in zip(self._tokens, self._types, strict=False) if kind in _LITERAL]
        bpe.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in literal])
        return bpe


class TextStream:
    """Turns tokens into text as they come, holding back a character until its last byte is there."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, tokens: Iterable[int], *, last: bool = False) -> str:
        return self._utf8.decode(b"".join(map(self._tokenizer.piece, tokens)), final=last)
