import random
from types import SimpleNamespace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tapgate.gates.instrumented import corpus, load
from tapgate.gates.mutants.catalogue import schedule as schedule_mutants
from tapgate.gates.request import Request
from tapgate.gates.schedule import gate as schedule_gate
from tapgate.gates.schedule.baseline import plain_run
from tapgate.gates.schedule.clauses import ALONE, CACHE, PLAIN_RUN, Checker
from tapgate.gates.schedule.coverage import by_clause
from tapgate.gates.schedule.generate import EVERY_PENALTY, REQUIRED, Composer
from tapgate.gates.schedule.schedules import (
    NATURAL,
    PLAIN_PASS,
    ScriptedSequence,
    alone,
    interleave,
    keeping,
    mixing_cases,
    thorough_interleaving,
)
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.generate.sampling_params import MODEL_CARD

MUTANTS = {mutant.name: mutant for mutant in schedule_mutants.MUTANTS}


def verdicts(result):
    return {clause.name: clause.verdict for clause in result.clauses}


def test_schedule_gate_reaches_the_hard_case_when_the_draft_is_never_accepted(narrow, device, monkeypatch):
    propose = Engine.propose
    monkeypatch.setattr(Engine, "propose", lambda engine, draft_step, **how: propose(engine, draft_step, **how).neg_())
    monkeypatch.setattr(schedule_gate, "Composer", lambda *args: Composer(*args[:2], search=1, reference_draft=False))
    result = schedule_gate.run(Request(narrow, device, depth=1))
    assert verdicts(result)["plain_pass_follows_multirow_keep"] == verdicts(result)[PLAIN_RUN] == "pass"
    assert [case for case, count in result.data["cases"].items() if not count] == [
        "plain pass after the draft's own multi-row keep"
    ]
    assert "every multi-row keep was scripted" in result.notices[-1]
    assert result.data["schedule"][0]["title"] == "mixed"


@pytest.mark.parametrize("depth", [0, 1, 2, 8])
@pytest.mark.parametrize("slots", [2, 3])
@pytest.mark.parametrize("searched", [1, 3])
def test_the_mixed_schedule_mixes_in_every_way_whatever_the_search_finds(depth, slots, searched):
    class Dry(Composer):
        def sequence(self, name, prompt, sampling, actions, ending=None, search=False):
            actions = [
                *([NATURAL] * searched + [PLAIN_PASS]) * search * (depth > 0),
                *actions,
                *[NATURAL] * bool(ending),
            ]
            return ScriptedSequence(name, None, actions if depth else [PLAIN_PASS] * len(actions))

    config = EngineConfig(slots=slots, depth=depth)
    sequences = list(
        map(Dry(SimpleNamespace(engine=SimpleNamespace(config=config, device=INTERPRETER)), []).required, REQUIRED)
    )
    assert mixing_cases(thorough_interleaving("", sequences, slots)) == set(by_clause(config)["slots_share_passes"])


def test_a_case_that_was_never_reached_fails():
    clauses = Checker(EngineConfig(slots=2, depth=2)).clauses()
    assert {clause.verdict for clause in clauses} == {"fail"}
    assert any("required case: plain pass after a keep of 2" in clause.failure.message for clause in clauses)


@pytest.fixture(scope="module")
def pool(narrow, device):
    """Three slots at depth 2, and plain runs to play_and_check schedules to. One of them ends at the context's edge."""
    with load(Request(narrow, device), EngineConfig(ctx=12, slots=3, depth=2)) as decoder:
        text = corpus(narrow, 12)
        starts = ((text[:1], MODEL_CARD), (text[:7], EVERY_PENALTY))
        yield decoder, [plain_run(decoder, prompt, sampling, 7, reference_draft=True) for prompt, sampling in starts]


actions = st.lists(
    st.sampled_from([PLAIN_PASS, NATURAL, keeping(1), keeping(2), keeping(3), keeping(2, 1)]), min_size=1, max_size=3
)
sketches = st.lists(st.tuples(st.integers(0, 1), actions, st.integers(1, 9)), min_size=2, max_size=4)


@settings(max_examples=4, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(sketches, st.integers(2, 3), st.integers(0, 2**32))
def test_random_schedules(pool, sketches, slots, seed):
    decoder, baselines = pool
    sequences = [
        ScriptedSequence(
            "drawn", baselines[which], actions, limit=7, stop=tuple(baselines[which].tokens[stop : stop + 1])
        )
        for which, actions, stop in sketches
    ]
    checker, _ = schedule_gate.play_and_check(
        decoder, [alone(sequences[0]), interleave("drawn", sequences, slots, random.Random(seed), 0.3)]
    )
    assert checker.failures == {} and min(checker.compared[name] for name in (PLAIN_RUN, ALONE, CACHE)) > 0


def test_a_sequence_that_the_gate_draws_passes(pool):
    decoder, baselines = pool
    sequence = Composer(decoder, baselines[1].prompt).drawn("drawn", random.Random(0), 2)
    checker, _ = schedule_gate.play_and_check(decoder, [alone(sequence)])
    assert checker.failures == {} and checker.compared[CACHE] > 0


@pytest.mark.parametrize(
    "name",
    [
        "plain_pass_reads_first_snapshot",
        "draft_cursor_too_far",
        "rollback_assumes_full_depth",
        "reused_slot_inherits_state",
    ],
)
def test_an_injected_fault_fails_its_clause(narrow, device, name):
    with MUTANTS[name].plant():
        clauses = MUTANTS[name].trial(Request(narrow, device))
    assert MUTANTS[name].expected in [clause.name for clause in clauses if clause.verdict == "fail"]
