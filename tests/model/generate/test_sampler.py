import ctypes
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapgate.gates.sampling import reference, sampler_clauses
from tapgate.model.errors import BadInput
from tapgate.model.generate.sampling_params import GREEDY, MODEL_CARD, Sampling, resolve

samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-30, 0.3, 1, 1e6]),
    top_k=st.sampled_from([-1, 0, 1, 2, 7, 65, 1000, 10**6]),
    top_p=st.sampled_from([0, 0.5, 0.99, 1]),
    min_p=st.sampled_from([0, 0.1, 1]),
    repeat_penalty=st.sampled_from([1e-6, 1, 1.3]),
    frequency_penalty=st.sampled_from([-2, 0, 0.3]),
    presence_penalty=st.sampled_from([0, 1.5, 1e6]),
    repeat_last_n=st.sampled_from([-1, 0, 1, 3, 64]),
    seed=st.integers(0, 2**63 - 1),
)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([3, 70, 1025]), st.lists(samplings, min_size=1, max_size=4), st.integers(0, 99), st.booleans())
def test_any_settings_match_the_reference(device, vocab, chosen, seed, tied):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 4, (len(chosen), vocab)).astype(np.float32)
    logits = np.round(logits / 4) if tied else logits
    history = rng.choice(np.argsort(-logits[0])[:3], rng.integers(1, 12)).tolist()
    for draw in sampler_clauses.draw_rows(device, logits, history, int(rng.integers(len(history) + 1)), chosen):
        assert reference.check(draw, str(draw.sampling)) is None


def test_a_row_draws_the_same_alone_and_beside_others(device):
    chosen = [GREEDY, MODEL_CARD, Sampling(1.0, top_p=0.9, seed=3)]
    logits = np.random.default_rng(0).normal(0, 2, (3, 1500)).astype(np.float32)
    together = sampler_clauses.draw_rows(device, logits, [1, 2, 3], 2, chosen)
    for row, beside in enumerate(together):
        (single,) = sampler_clauses.draw_rows(device, logits[row : row + 1], [1, 2, 3], 2, chosen[row : row + 1])
        assert (single.token, single.kept) == (beside.token, beside.kept)
        assert np.array_equal(single.scores, beside.scores)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_keep_nothing_and_still_give_a_valid_token(device, bad):
    logits = np.zeros((3, 40), dtype=np.float32)
    logits[:, 7] = bad
    draws = sampler_clauses.draw_rows(device, logits, [7], 1, [GREEDY, replace(MODEL_CARD, top_k=3), Sampling(1.0)])
    assert [(draw.kept, 0 <= draw.token < 40) for draw in draws] == [(0, True)] * 3


@pytest.mark.needs_gpu
def test_the_sampler_at_the_released_vocabulary(device):
    assert sampler_clauses.filters_match_the_reference(device, 248_320, seed=1).failure is None


def test_the_reference_refuses_each_kind_of_wrong_draw(device):
    logits = np.linspace(2, -2, 30, dtype=np.float32)[None]
    (draw,) = sampler_clauses.draw_rows(device, logits, [0, 1], 2, [replace(MODEL_CARD, top_k=5, top_p=1)])
    assert reference.check(draw, "") is None
    assert "penalised logit" in reference.check(replace(draw, scores=draw.logits), "").message
    assert "filters kept 6" in reference.check(replace(draw, kept=6), "").message
    assert "filters remove" in reference.check(replace(draw, token=29), "").message
    assert "behind" in reference.check(replace(draw, token=2 if draw.token != 2 else 3), "").message


@pytest.mark.parametrize("sampling", [each for each in sampler_clauses.FILTERS if not each.greedy], ids=str)
def test_the_reference_gives_llama_cpps_distribution(sampling):
    llama = pytest.importorskip("llama_cpp")
    logits = np.random.default_rng(1).normal(0, 3, 500).astype(np.float32)
    history = np.argsort(-logits)[[0, 3, 3, 1, 5, 3, 2]].tolist()
    window = len(history) if sampling.repeat_last_n < 0 else sampling.repeat_last_n
    penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for stage in (
        llama.llama_sampler_init_penalties(len(logits), window, *penalties),
        llama.llama_sampler_init_top_k(sampling.top_k),
        llama.llama_sampler_init_top_p(sampling.top_p, 1),
        llama.llama_sampler_init_min_p(sampling.min_p, 1),
        llama.llama_sampler_init_temp(sampling.temperature),
        llama.llama_sampler_init_dist(0),
    ):
        llama.llama_sampler_chain_add(chain, stage)
    for token in history:
        llama.llama_sampler_accept(chain, token)
    data = (llama.llama_token_data * len(logits))(*((token, logit, 0.0) for token, logit in enumerate(logits)))
    candidates = llama.llama_token_data_array(data, len(logits), -1, False)
    llama.llama_sampler_apply(chain, ctypes.byref(candidates))
    theirs = np.zeros(len(logits))
    for candidate in candidates.data[: candidates.size]:
        theirs[candidate.id] = candidate.p
    llama.llama_sampler_free(chain)

    scores, _ = reference.penalise(logits.astype(np.float64), history, sampling)
    np.testing.assert_allclose(reference.distribution(scores, sampling), theirs, rtol=1e-4)


def test_a_flag_beats_the_file_which_beats_the_default():
    file = {"general.sampling.temp": 1.0, "general.sampling.top_p": float(np.float32(0.95)), "general.sampling.xtc": 1}
    found = resolve({"temperature": 0.5, "top_k": None, "seed": 0}, file)
    assert found.sampling == Sampling(0.5, top_p=0.95)
    assert "temp 0.5 (flag), top-k 0 (default), top-p 0.95 (general.sampling.top_p)" in found.describe()
    assert found.ignored == ("general.sampling.xtc",)


def test_a_zero_flag_overrides_the_file_and_only_a_draw_gets_a_fresh_seed():
    file = {"general.sampling.temp": 1.0}
    assert resolve({"temperature": 0.0}, file).sampling == GREEDY
    assert len({resolve({}, file).sampling.seed for _ in range(5)}) > 1


@pytest.mark.parametrize(
    ("flags", "file", "cause"),
    [
        ({"temperature": float("nan")}, {}, "--temp must be from 0"),
        ({"top_p": 1.5}, {}, "--top-p must be from 0 to 1"),
        ({"repeat_penalty": 0.0}, {}, "--repeat-penalty"),
        ({}, {"general.sampling.top_k": "many"}, "general.sampling.top_k, which --top-k overrides, must be a whole"),
    ],
)
def test_bad_settings_are_named(flags, file, cause):
    with pytest.raises(BadInput, match=cause):
        resolve(flags, file)
