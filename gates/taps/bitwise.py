"""Claims that hold bit for bit: a row's results do not depend on how it was run."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tapgate.gates.taps.required import INCOMING, OUTGOING, stem_of
from tapgate.gates.taps.scenarios import Script, tile_crossing_rows
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.tile_edges import boundaries
from tapgate.model.taps.stepper import Path, Recording, Tapper, Taps

PROMPT_ROWS = 3  # and one more in each further slot, so that no two slots are at the same position
_OUTPUTS = ("hidden", "logits", "draft.hidden", "draft.logits")


class Bench:
    """Slots that hold short prompts, and can be put back so that the same rows are run again another way."""

    def __init__(self, engine: Engine, seed: int = 0) -> None:
        self.engine, self.tapper = engine, Tapper(engine)
        self.script = Script(engine.spec, seed)
        self.slots = range(max(engine.setup.slots - 2, 0), engine.setup.slots)[::-1]
        self.lengths = {slot: PROMPT_ROWS + slot % 2 for slot in self.slots}
        wide = engine.setup.depth + 1  # the interpreter pays for each row, so there two slots share that many
        counts = (wide if engine.device.is_gpu or len(self.slots) == 1 else max(wide - 2, 2), 2)
        self.tokens = {slot: self.script.tokens(count) for slot, count in zip(self.slots, counts, strict=False)}
        self.slot = self.slots[0]
        for slot, length in self.lengths.items():
            engine.reset(slot)
            engine.prefill(slot, self.script.tokens(length))
        self._saved = [(live, live.to("cpu", copy=True)) for slot in self.slots for live in self._committed(slot)]

    def _committed(self, slot: int) -> list[Tensor]:
        caches = self.engine.caches
        states = [ring[slot, (self.lengths[slot] - 1) % ring.shape[1]] for ring in caches.state.values()]
        return [caches.lengths[slot : slot + 1], caches.carry[slot], *states, *(c[slot] for c in caches.conv.values())]

    def rewind(self) -> None:
        """What an earlier run wrote becomes NaN, so that it cannot stand in for what this one fails to write."""
        caches = self.engine.caches
        for name in self.engine.buffers.keys() & set(_OUTPUTS):
            self.engine.buffers[name].fill_(torch.nan)
        for slot, length in self.lengths.items():
            for ring in caches.state.values():
                ring[slot].fill_(torch.nan)
            for cache in (*caches.keys.values(), *caches.values.values()):
                cache[slot, :, length : length + len(self.tokens[slot]) + 1].fill_(torch.nan)
        for live, saved in self._saved:
            live.copy_(saved)

    def memory(self, slot: int, start: int, end: int) -> Taps:
        """What a slot holds after the rows from `start` to `end`."""
        caches, held = self.engine.caches, {}
        for layer, ring in caches.state.items():
            window = range(max(end - self.engine.spec.conv_width + 1, 0), end)
            held[f"new_state-{layer}"] = ring[slot, (end - 1) % ring.shape[1]].transpose(1, 2)
            history = caches.conv[layer][slot]
            held[f"conv_state_last-{layer}"] = history[[position % len(history) for position in window]]
        for layer in caches.keys:
            for kind, cache in (("keys", caches.keys), ("values", caches.values)):
                held[f"cached_{kind}-{layer}"] = cache[layer][slot, :, start:end].transpose(0, 1)
        return {name: tensor.to("cpu", copy=True) for name, tensor in held.items()}

    def memory_after_run(self, slot: int) -> Taps:
        return self.memory(slot, self.lengths[slot], self.lengths[slot] + len(self.tokens[slot]))

    def run(self, slot: int, path: Path = "decode", tapped: bool = True, rows: int | None = None) -> Taps:
        """Proposals, a pass of several rows and the draft's walk: their taps, and what they leave in the slot."""
        self.rewind()
        tokens = self.tokens[slot][:rows]
        taps: Taps = {}
        links = 0 if self.engine.draft is None else 2 if self.engine.device.is_gpu else 1
        for link, token in enumerate(tokens[:links]):
            proposal = self.tapper.propose(slot, token, link, path, tapped=tapped)
            taps |= {f"{name} of proposal {link}": tap for name, tap in proposal.items()}
        taps |= self.tapper.trunk(slot, tokens, path, tapped=tapped)
        if self.engine.draft:
            taps |= self.tapper.walk(path, tapped=tapped)
        return taps | self.memory(slot, self.lengths[slot], self.lengths[slot] + len(tokens))

    @cached_property
    def untapped(self) -> Taps:
        return self.run(self.slot, tapped=False)


def tapped_equals_untapped(bench: Bench) -> Clause:
    pairs = [(bench.untapped, bench.run(bench.slot))]
    return _same("tapped_equals_untapped", pairs, "hidden rows, logits, states and caches", "once it is tapped")


def graph_equals_eager(bench: Bench) -> Clause:
    """Each graph is captured in one slot, and replayed in the other too."""
    if not bench.engine.device.is_gpu:
        return Clause.not_run("graph_equals_eager", "CUDA graphs need a GPU", needs_card=True)
    rows = min(map(len, bench.tokens.values()))
    runs = [(slot, tapped, rows) for tapped in (True, False) for slot in bench.slots] + [(bench.slot, False, None)]
    pairs = ((bench.run(slot, "decode", *how), bench.run(slot, "graph", *how)) for slot, *how in runs)
    return _same("graph_equals_eager", pairs, "taps, states and caches", "in a graph")


def row_alone_equals_row_in_batch(bench: Bench) -> Clause:
    engine, tapper = bench.engine, bench.tapper
    bench.rewind()
    engine.rows.arrange([(slot, len(tokens)) for slot, tokens in bench.tokens.items()])
    engine.rows.write([token for tokens in bench.tokens.values() for token in tokens])
    batch = Recording(engine.spec, None, None, {})
    engine.forward(probe=batch)
    if engine.draft:
        engine.walk(store_only=False, probe=batch)
    together = [batch.taps, *map(bench.memory_after_run, bench.slots)]

    bench.rewind()
    rows, names = [], set(batch.taps)
    for slot, tokens in bench.tokens.items():
        for token in tokens:
            rows.append(tapper.trunk(slot, [token], names=names) | (tapper.walk(names=names) if engine.draft else {}))
            tapper.commit(1)
    by_row = {name: torch.cat([row[name] for row in rows]) for name in batch.taps}
    pairs = zip([by_row, *map(bench.memory_after_run, bench.slots)], together, strict=True)
    what = f"taps, states and caches of {len(rows)} rows in {len(bench.slots)} slot{'s' * (len(bench.slots) > 1)}"
    return _same("row_alone_equals_row_in_batch", pairs, what, "in a batch")


def store_only_walk_equals_full_walk(bench: Bench) -> Clause:
    name, engine = "store_only_walk_equals_full_walk", bench.engine
    if not engine.draft:
        return Clause.not_run(name, f"no draft: {engine.model.no_draft_reason}")
    cached = (f"cached_{kind}-{engine.spec.layers}" for kind in ("keys", "values"))
    full = {key: bench.untapped[key] for key in cached}
    bench.rewind()
    bench.tapper.trunk(bench.slot, bench.tokens[bench.slot], tapped=False)
    bench.tapper.walk(store_only=True, tapped=False)
    pairs = [(full, bench.memory_after_run(bench.slot))]
    return _same(name, pairs, "the draft's keys and values", "after a store-only walk")


def prefill_equals_its_tapped_chunks(bench: Bench) -> Clause:
    """Ties the prompt loop that `generate` uses to tapped chunks no longer than those that the oracle judges."""
    engine, tapper, slot = bench.engine, bench.tapper, bench.slot
    chunk = engine.setup.prefill_rows
    tokens = bench.script.tokens(min(chunk + PROMPT_ROWS, engine.setup.ctx))
    engine.reset(slot)
    judged = min(chunk, tile_crossing_rows(boundaries(engine.spec)))
    for start in range(0, len(tokens), judged):
        logits = tapper.trunk(slot, tokens[start : start + judged], "prefill", names=["result_output"])
        if engine.draft:
            tapper.walk("prefill", store_only=True, names=[])
        tapper.commit(engine.rows.count)
    stepwise = bench.memory(slot, 0, len(tokens)) | logits
    for cache in (*engine.caches.keys.values(), *engine.caches.values.values()):
        cache[slot, :, : len(tokens)].fill_(torch.nan)
    engine.reset(slot)
    whole = {"result_output": engine.prefill(slot, tokens).cpu()} | bench.memory(slot, 0, len(tokens))
    what = f"logits, states and caches of {len(tokens)} rows in chunks of {chunk}, and tapped in chunks of {judged}"
    return _same("prefill_equals_its_tapped_chunks", [(stepwise, whole)], what, "in the prompt loop")


def clauses(engine: Engine, seed: int) -> list[Clause]:
    bench = Bench(engine, seed)
    return [
        tapped_equals_untapped(bench),
        graph_equals_eager(bench),
        row_alone_equals_row_in_batch(bench),
        store_only_walk_equals_full_walk(bench),
        prefill_equals_its_tapped_chunks(bench),  # last, as it overwrites the bench's prompts
    ]


def _same(name: str, pairs: Iterable[Sequence[Mapping[str, Tensor]]], what: str, how: str) -> Clause:
    """Each tensor of a pair's first must be finite, and be in its second with the same bits."""
    values = 0
    for expected, found in pairs:
        for tap, tensor in expected.items():
            if failure := _difference(tap, tensor.cpu(), found[tap].cpu() if tap in found else None, how):
                return Clause.judged(name, values, what, failure)
            values += tensor.numel()
    return Clause.judged(name, values, f"{what}: {values:,} values, bit for bit")


def _difference(tap: str, expected: Tensor, found: Tensor | None, how: str) -> Failure | None:
    name = tap.partition(" ")[0]
    if found is None or found.shape != expected.shape:
        return Failure(f"{tap} is missing or has another shape {how}", name)
    if not bool(expected.isfinite().all()):
        return Failure(f"{tap} is not finite", name)
    bits = torch.int16 if expected.element_size() == 2 else torch.int32
    differs = expected.contiguous().view(bits) != found.contiguous().view(bits)
    if not bool(differs.any()):
        return None
    row = None if stem_of(name) in (*INCOMING, *OUTGOING) else int(differs.nonzero()[0, 0])
    error = float((expected.double() - found.double()).abs().max())
    where = tap if row is None else f"{tap} row {row}"
    return Failure(f"{where}: {int(differs.sum()):,} values change {how}, by up to {error:.1e}", name, None, row, error)
