"""The oracle, run on the tokens that the server returned: in float64, and with the server's rounding imitated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from tapgate.gates.oracle import taps
from tapgate.gates.oracle.arithmetic.rounded import Casts, Rounding
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.forward import EXACT, Oracle, Variant
from tapgate.gates.oracle.graph.nodes import Role
from tapgate.gates.server.queries import Logprobs, Row, ServerCompletion, Tokens
from tapgate.model.file import ModelFile
from tapgate.refsets.steps import Step

CANDIDATES = 8  # the likeliest tokens of each variant, kept beside those that the server names
LOGITS_AT_ONCE = 1 << 26
ELEMENTS_AT_ONCE = 1 << 25  # of one tap. A whole round of 35B-A3B is then one batch, which decodes each layer once
SHARED_WEIGHTS = 300_000_000  # variants share the decoding of tensors up to this size, such as the experts of 35B-A3B

Result = TypeVar("Result")
Place = tuple[int, int]  # a step, and a row in it
DraftKey = tuple[Tokens, int]  # the tokens before a proposal, and its step in the chain, from 1


@dataclass(frozen=True)
class Predictions:
    exact: dict[Tokens, Logprobs]  # by context
    imitated: dict[Tokens, Logprobs]  # of the same tokens
    proposals: dict[DraftKey, int]  # the draft's likeliest token
    imitated_proposals: dict[DraftKey, int]


class Predictor:
    """Each call is one pass over the weights, however many texts and variants it has."""

    def __init__(self, model: ModelFile, device: str, pairing: str, progress: Callable[[str], None]) -> None:
        self.model, self._device, self._pairing, self._progress = model, device, pairing, progress
        self._oracle = Oracle(model, device, SHARED_WEIGHTS, ELEMENTS_AT_ONCE)

    def following(self, convention: str) -> "Predictor":
        return Predictor(self.model.following([convention]), self._device, self._pairing, self._progress)

    @property
    def has_choices(self) -> bool:
        """Whether the model takes a top k of experts or of key blocks, where rounding can flip a near-tie."""
        return any(node.role in (Role.CHOICE, Role.BLOCKS) for node, _ in taps.nodes_by_name(self.model.spec).values())

    def predict(
        self,
        completions: Iterable[ServerCompletion],
        drafted: Iterable[tuple[ServerCompletion, int]],
        precision: Precision,
    ) -> Predictions:
        """For every row of `completions`, and for the draft of those in `drafted`, each to its depth."""
        variants = [EXACT, Variant(Rounding(precision, casts=Casts()))]
        named = _named_tokens(row for completion in completions for row in completion.rows())
        plan = _Steps(named)
        for completion, depth in drafted:
            plan.add_draft(completion, depth, shift=int(self._pairing == "shifted"))

        def compute() -> Predictions:
            hidden = self._hidden(plan.steps, variants)
            exact, imitated = self._logprobs(named, plan.trunk, hidden, variants)
            proposals = (self._proposals(plan.draft, *each) for each in zip(hidden, variants, strict=True))
            return Predictions(exact, imitated, *proposals)

        return self._where_it_fits(compute)

    def logprobs(self, rows: Iterable[Row], variants: Sequence[Variant]) -> list[dict[Tokens, Logprobs]]:
        """What each variant gives at these rows."""
        named = _named_tokens(rows)
        plan = _Steps(named)

        def compute() -> list[dict[Tokens, Logprobs]]:
            pairs = zip(self._hidden(plan.steps, variants), variants, strict=True)
            return [self._logprobs(named, plan.trunk, [own], [variant])[0] for own, variant in pairs]

        return self._where_it_fits(compute)

    def _where_it_fits(self, compute: Callable[[], Result]) -> Result:
        """The server may have filled the GPU. The oracle then moves to the CPU."""
        try:
            return compute()
        except RuntimeError as error:
            if self._device == "cpu" or "out of memory" not in str(error):
                raise
        self._progress("server: the GPU is too full, perhaps of the server, so the oracle runs on the CPU")
        self._device, self._oracle = "cpu", Oracle(self.model, "cpu", SHARED_WEIGHTS, ELEMENTS_AT_ONCE)
        return compute()

    def _hidden(self, steps: Sequence[Step], variants: Sequence[Variant]) -> list[dict[Place, Tensor]]:
        """For each variant, the rows that the head takes."""
        hidden: list[dict[Place, Tensor]] = [{} for _ in variants]
        keep = {taps.head_input(self.model.spec, graph) for graph in {step.graph for step in steps}}
        for _, chunk, values in self._oracle.stream(steps, keep, self._pairing, variants):
            assert chunk.step is not None
            for own, value in zip(hidden, values, strict=True):
                own |= {(chunk.step, chunk.offset + index): row for index, row in enumerate(value)}
        return hidden

    def _logprobs(
        self,
        named: Mapping[Tokens, set[int]],
        places: Mapping[Tokens, Place],
        hidden: Sequence[Mapping[Place, Tensor]],
        variants: Sequence[Variant],
    ) -> list[dict[Tokens, Logprobs]]:
        found: list[dict[Tokens, Logprobs]] = [{} for _ in variants]
        for contexts in self._batches(list(places)):
            tables = [
                self._oracle.logits(torch.stack([own[places[c]] for c in contexts]), "trunk", variant).log_softmax(-1)
                for own, variant in zip(hidden, variants, strict=True)
            ]
            likeliest = torch.cat([table.topk(CANDIDATES).indices for table in tables], 1).tolist()
            wanted = [[*top, *named[context]] for top, context in zip(likeliest, contexts, strict=True)]
            width = max(map(len, wanted))
            index = torch.tensor([tokens + tokens[:1] * (width - len(tokens)) for tokens in wanted])
            for own, table in zip(found, tables, strict=True):
                values = table.gather(1, index.to(table.device)).tolist()
                for context, tokens, row in zip(contexts, wanted, values, strict=True):
                    own[context] = dict(zip(tokens, row, strict=False))
        return found

    def _proposals(
        self, places: Mapping[DraftKey, Place], hidden: Mapping[Place, Tensor], variant: Variant
    ) -> dict[DraftKey, int]:
        found: dict[DraftKey, int] = {}
        for keys in self._batches(list(places)):
            logits = self._oracle.logits(torch.stack([hidden[places[key]] for key in keys]), "draft", variant)
            found |= zip(keys, logits.argmax(-1).tolist(), strict=True)
        return found

    def _batches(self, rows: list) -> Iterator[list]:
        size = max(LOGITS_AT_ONCE // self.model.spec.vocab, 1)
        return (rows[first : first + size] for first in range(0, len(rows), size))


def _named_tokens(rows: Iterable[Row]) -> dict[Tokens, set[int]]:
    named: dict[Tokens, set[int]] = defaultdict(set)
    for row in rows:
        named[row.context].update(row.logprobs, () if row.token is None else (row.token,))
    return named


class _Steps:
    """The steps that the oracle takes, and where each wanted row lies in them. Prefixes share a step."""

    def __init__(self, contexts: Iterable[Tokens]) -> None:
        self.steps: list[Step] = []
        self.trunk: dict[Tokens, Place] = {}
        self.draft: dict[DraftKey, Place] = {}
        for context in sorted(contexts, reverse=True):
            if not self.steps or self.steps[-1].tokens[: len(context)] != context:
                self.steps.append(Step("trunk", len(self.steps), context, tuple(range(len(context))), len(context)))
            self.trunk[context] = len(self.steps) - 1, len(context) - 1

    def add_draft(self, completion: ServerCompletion, depth: int, shift: int) -> None:
        """Every chain is fed the text's own tokens, which is exact for as long as its proposals are accepted."""
        text = completion.text
        predicted = range(len(completion.prompt) + 1, len(text))
        if not predicted:
            return
        slot, fed = self.trunk[text[:-1]][0], text[shift:-1]
        self.draft |= {(text[:position], 1): (len(self.steps), position - 1 - shift) for position in predicted}
        self.steps.append(Step("draft", slot, fed, tuple(range(len(fed))), len(fed)))
        for first in reversed(predicted):  # a chain overwrites the rows after its start
            for step, position in enumerate(range(first + 1, min(first + depth, len(text))), 2):
                self.draft[text[:position], step] = len(self.steps), 0
                self.steps.append(Step("draft", slot, (text[position - 1],), (position - 1 - shift,), 0, chained=True))
