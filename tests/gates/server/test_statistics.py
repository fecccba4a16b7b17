"""The stated sensitivities and false-alarm rates, on simulated servers."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

from tapgate.gates import pins
from tapgate.gates.server.clauses import draft_on
from tapgate.gates.server.clauses.draft_right import accepted_drafts_match_the_oracle, replay, with_fitting_conventions
from tapgate.gates.server.clauses.sampling import sampled_tokens_follow_the_distribution
from tapgate.gates.server.noise import Bands, Errors, Noise, likeliest
from tapgate.gates.server.predictions import Predictions
from tapgate.gates.server.queries import TOP, Drafts, Row, ServerCompletion
from tapgate.gates.server.transcript import SAMPLED
from tapgate.tools.fixture.presets import preset_for

ROWS, VOCAB = 384, 16
LOGITS = 2.5 * np.random.default_rng(0).standard_normal((ROWS, VOCAB))


def table(logits):
    return {(row,): dict(enumerate(values)) for row, values in enumerate(special.log_softmax(logits, 1).tolist())}


def noisy(random, size):
    return LOGITS + size * random.standard_normal(LOGITS.shape)


@pytest.fixture(scope="module")
def predictions():
    random = np.random.default_rng(1)
    proposals = {((row,), 1): token for row, token in enumerate(noisy(random, 2).argmax(1))}
    return Predictions(table(LOGITS), table(noisy(random, 0.02)), proposals, proposals)


def test_heavy_tailed_noise_at_the_limit_raises_no_alarm():
    random = np.random.default_rng(2)
    for rows in (20, 45, 240):
        for _ in range(10):
            bands = Bands("error", random.lognormal(-6, 1.2, 600), 0, 0)
            assert not bands.fail(pins.SERVER_NOISE_FACTOR * random.lognormal(-6, 1.2, (100, rows))).any()


@pytest.mark.parametrize("kind", ["logprobs", "margins"])
def test_stated_sensitivity_is_caught_and_a_third_of_it_is_not(predictions, kind):
    noise, random = Noise(predictions, has_choices=False), np.random.default_rng(3)

    def errors(size):
        rows = []
        for context, logprobs in table(noisy(random, size)).items():
            top = likeliest(logprobs, TOP)
            rows.append(Row(context, top[0], {token: logprobs[token] for token in top}))
        return Errors(**{kind: getattr(Errors.of(rows, predictions.exact), kind)})

    stated = noise.sensitivity(errors(0))
    assert sum(noise.worst(errors(stated)).fails for _ in range(10)) >= 8
    assert sum(noise.worst(errors(stated / 3)).fails for _ in range(10)) == 0


def test_one_nan_fails(predictions):
    rows = [Row(context, None, {0: logprobs[0]}) for context, logprobs in predictions.exact.items()]
    rows[7].logprobs[0] = math.nan
    assert Noise(predictions, has_choices=True).worst(Errors.of(rows, predictions.exact)).fails


def test_sampling_test_has_its_stated_power(predictions):
    noise, random = Noise(predictions, has_choices=False), np.random.default_rng(5)
    kept = np.where(np.sort(LOGITS)[:, [-SAMPLED.top_k]] <= LOGITS, LOGITS / SAMPLED.temperature, -np.inf)
    proposed = np.eye(VOCAB)[list(predictions.proposals.values())]

    def judged(tempered):
        tokens = (tempered + random.gumbel(size=tempered.shape)).argmax(1).tolist()
        rows = [Row((row,), token, {}) for row, token in enumerate(tokens)]
        return sampled_tokens_follow_the_distribution(rows, predictions, noise)

    def failures(tempered):
        return [clause.failure.message for _ in range(20) if (clause := judged(tempered)[0]).failure]

    stated = judged(kept)[1]
    assert not failures(kept)
    for sign in (1, -1):
        assert len(failures(kept * (1 + sign * stated["least_temperature_tilt"]))) >= 15
    favouring = failures(kept + proposed * stated["least_proposal_tilt"])
    assert sum("more are the draft's proposal" in message for message in favouring) >= 15


def test_right_sampler_passes_though_rounding_reorders_its_top_k():
    """One token is far ahead of many close rivals, as in a deep model at a coarse precision."""
    random = np.random.default_rng(6)
    exact = 0.2 * random.standard_normal((2000, 60))
    exact[:, 0] = 3
    imitated, served = (exact + 0.1 * random.standard_normal(exact.shape) for _ in range(2))
    kept = np.where(np.sort(served)[:, [-SAMPLED.top_k]] <= served, served / SAMPLED.temperature, -np.inf)
    tokens = (kept + random.gumbel(size=kept.shape)).argmax(1).tolist()
    predictions = Predictions(table(exact), table(imitated), {}, {})
    rows = [Row((row,), token, {}) for row, token in enumerate(tokens)]
    clause, figures = sampled_tokens_follow_the_distribution(rows, predictions, Noise(predictions, has_choices=False))
    assert clause.verdict == "pass" and figures["share_of_band"] < 0.5


def drafted_texts(drafts):
    """Eight texts of 25 tokens. Each pass of the oracle's draft is right for two tokens and then wrong."""
    texts = [ServerCompletion((text,), tuple(range(100, 125)), {}, drafts) for text in range(8)]
    proposals = {
        (each.text[:at], step): each.text[at] if step < 3 else 0
        for each in texts
        for at in range(2, 26)
        for step in (1, 2, 3)
    }
    return texts, Predictions({}, {}, proposals, proposals)


def test_replay_follows_the_passes():
    texts, predictions = drafted_texts(None)
    found = replay(texts[:1], predictions.proposals, 3)
    assert (found.passes, found.accepted, found.proposed) == (8, 16, 23)
    assert sorted(map(len, found.rejected)) == [5, 8, 11, 14, 17, 20, 23]


@pytest.mark.parametrize(
    ("drafts", "verdict"),
    [
        (Drafts(23, 16, 8), "pass"),
        (Drafts(24, 17, 8), "pass"),  # it counts a draft past the last token
        (Drafts(11, 10, 14), "pass"),  # it proposes only where it is sure
        (Drafts(27, 14, 10), "fail"),
        (Drafts(18, 18, 6), "fail"),
        (Drafts(12, 3, 21), "fail"),
        (Drafts(1, 1, 23), "fail"),  # it drafts in its first pass only
    ],
)
def test_accepted_count_at_depth_three(drafts, verdict):
    texts, predictions = drafted_texts(drafts)
    assert draft_on.depth_in_use(texts, 3) == 3
    assert accepted_drafts_match_the_oracle(texts, predictions, 3)[0].verdict == verdict


def test_convention_under_which_the_count_is_right_is_named():
    texts, right = drafted_texts(Drafts(23, 16, 8))
    wrong = Predictions({}, {}, *[dict.fromkeys(right.proposals, 0)] * 2)
    predictor = SimpleNamespace(
        model=preset_for("tiny", "qwen4exp"),
        following=lambda name: SimpleNamespace(predict=lambda *_: right if name == "draft-norm=joint" else wrong),
    )
    clause = with_fitting_conventions(accepted_drafts_match_the_oracle(texts, wrong, 3)[0], texts, 3, predictor, None)
    assert clause.failure.matches == ("--convention draft-norm=joint",)


def test_one_wrong_token_fails_unless_rounding_moves_some_row_as_far(predictions):
    rows = [Row(context, likeliest(logprobs, 1)[0], {}) for context, logprobs in predictions.exact.items()]
    rows[0] = Row((0,), min(predictions.exact[0,], key=predictions.exact[0,].get), {})
    errors = Errors.of(rows, predictions.exact)
    assert Noise(predictions, has_choices=False).worst(errors).fails
    best = likeliest(predictions.exact[1,], 1)[0]
    moved = {token: logprob - 6 * (token != best) for token, logprob in predictions.exact[1,].items()}
    unsteady = replace(predictions, imitated=predictions.imitated | {(1,): moved})
    assert not Noise(unsteady, has_choices=False).worst(errors).fails


@pytest.mark.parametrize(("stated", "verdict"), [(0, "fail"), (1, "fail"), (2, "pass"), (3, "fail"), (None, "not_run")])
def test_depth_is_told_from_the_counts(stated, verdict):
    texts, _ = drafted_texts(Drafts(19, 14, 10))
    assert draft_on.draft_has_the_stated_depth(texts, stated).verdict == verdict
