"""The file's tokenizer against the checkpoint's. Every engine that reads the file shares a mistake in it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from tapgate.gates.verdict import Clause, Failure, Finding
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.metadata import CONTROL, NORMAL, UNUSED, USER_DEFINED
from tapgate.model.messages import shown
from tapgate.model.text.tokenizer import Tokenizer

TOKENIZER, SPECIAL_TOKENS = "tokenizer_matches_checkpoint", "special_tokens_match_checkpoint"
_PREFIX = "tokenizer.ggml."
_TYPE_NAMES = {NORMAL: "normal", CONTROL: "control", USER_DEFINED: "user-defined", UNUSED: "unused"}

Difference = tuple[str, str]  # a key, and what is wrong with it


class Vocabulary:
    """The tokenizer's keys in a header. A list of the wrong type counts as absent."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens: list[str] = self._list("tokens", str)
        self.merges: list[str] = self._list("merges", str)
        self.types: list[int] = self._list("token_type", int)
        self.types += [NORMAL] * (len(self.tokens) - len(self.types))

    def get(self, key: str) -> Any:
        return self._metadata.get(_PREFIX + key)

    def named(self, token: Any) -> str:
        known = type(token) is int and 0 <= token < len(self.tokens)
        return "absent" if token is None else f"{token} ({shown(self.tokens[token])})" if known else shown(token)

    def stop_tokens(self) -> tuple[int, ...]:
        ends = {f"{role}_token_id": self.get(f"{role}_token_id") for role in ("eos", "eot", "eom")}
        return Tokenizer({_PREFIX + key: value for key, value in (ends | {"tokens": self.tokens}).items()}).stop_tokens

    def _list(self, key: str, kind: type) -> list[Any]:
        value = self.get(key)
        return list(value) if isinstance(value, list) and value and type(value[0]) is kind else []


def tokenizer_matches_checkpoint(ours: Vocabulary, theirs: Vocabulary) -> Clause:
    detail = f"{len(theirs.tokens):,} tokens, {len(theirs.merges):,} merges"
    differences = [*_token_differences(ours, theirs), *_rule_differences(ours, theirs)]
    return _clause(TOKENIZER, len(theirs.tokens), detail, differences)


def _token_differences(ours: Vocabulary, theirs: Vocabulary) -> Iterator[Difference]:
    if len(ours.tokens) != len(theirs.tokens):
        yield "tokens", f"the file has {len(ours.tokens):,} tokens, and the checkpoint {len(theirs.tokens):,}"
    shared = range(min(len(ours.tokens), len(theirs.tokens)))
    real = [token for token in shared if theirs.types[token] != UNUSED]
    if wrong := [token for token in real if ours.tokens[token] != theirs.tokens[token]]:
        first = wrong[0]
        yield "tokens", _differs(f"token {first}", repr(ours.tokens[first]), repr(theirs.tokens[first]), wrong)
    if wrong := [token for token in shared if ours.types[token] not in _right_types(theirs, token)]:
        kinds = (_TYPE_NAMES.get(side.types[wrong[0]], side.types[wrong[0]]) for side in (ours, theirs))
        yield "token_type", _differs(f"token {theirs.named(wrong[0])}", next(kinds), next(kinds), wrong)


def _right_types(theirs: Vocabulary, token: int) -> tuple[int, ...]:
    """The converter marks an added token as control if it looks like one, whatever the checkpoint says."""
    kind, text = theirs.types[token], theirs.tokens[token]
    return (kind, CONTROL) if kind == USER_DEFINED and text.startswith("<|") and text.endswith("|>") else (kind,)


def _rule_differences(ours: Vocabulary, theirs: Vocabulary) -> Iterator[Difference]:
    pairs = list(zip_longest(ours.merges, theirs.merges))
    if wrong := [rank for rank, (own, other) in enumerate(pairs) if own != other]:
        own, other = pairs[wrong[0]]
        yield "merges", _differs(f"merge {wrong[0]}", repr(own), repr(other), wrong)
    for key, what in (("model", "the tokenizer"), ("pre", "the pre-tokenizer")):
        if theirs.get(key) not in (None, ours.get(key)):
            yield key, _differs(what, ours.get(key), theirs.get(key))


def special_tokens_match_checkpoint(ours: Vocabulary, theirs: Vocabulary, checkpoint: Checkpoint) -> Clause:
    """Those that change a prompt or end a text."""
    differences, adds_bos = [], theirs.get("add_bos_token")
    if bool(ours.get("add_bos_token")) != adds_bos:
        differences.append(("add_bos_token", _differs("add_bos_token", not adds_bos, adds_bos)))
    for role in ("eos", "bos") if adds_bos else ("eos",):
        own, other = ours.get(f"{role}_token_id"), theirs.get(f"{role}_token_id")
        if other not in (None, own):
            differences.append((f"{role}_token_id", _differs(role.upper(), ours.named(own), theirs.named(other))))
    ends, stops = _end_tokens(theirs, checkpoint), ours.stop_tokens()
    if missed := [token for token in ends if token not in stops and token != theirs.get("eos_token_id")]:
        differences.append(("eot_token_id", f"token {theirs.named(missed[0])} ends a text only in the checkpoint"))
    detail = f"text ends at {', '.join(map(theirs.named, ends[:4])) or 'no token'}; {'a' if adds_bos else 'no'} BOS"
    return _clause(SPECIAL_TOKENS, 1 + len(ends), detail, differences)


def _end_tokens(theirs: Vocabulary, checkpoint: Checkpoint) -> list[int]:
    """The tokenizer's EOS, and the tokens at which transformers stops generating."""
    listed = (checkpoint.read("generation_config.json") or checkpoint.config or {}).get("eos_token_id")
    ends = [theirs.get("eos_token_id"), *(listed if isinstance(listed, list) else [listed])]
    return sorted({token for token in ends if type(token) is int})


def _differs(what: str, own: object, other: object, wrong: Sequence[int] = ()) -> str:
    more = f", and {len(wrong) - 1:,} more differ" if len(wrong) > 1 else ""
    return f"{what} is {shown(own)} in the file and {shown(other)} in the checkpoint{more}"


def _clause(name: str, compared: int, detail: str, differences: list[Difference]) -> Clause:
    findings = [Finding(f"{_PREFIX}{key}: {message}", _PREFIX + key, name) for key, message in differences]
    failure = Failure(findings[0].message, tap=findings[0].tap) if findings else None
    return Clause.judged(name, compared, detail, failure, findings)
