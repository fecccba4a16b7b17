"""`--mtp auto`'s choices, against a simulated draft and clock."""

import random

import pytest

from tapgate.model.generate.auto_depth import AutoDepth
from tapgate.model.generate.sequence import Completion

RESIDENT, OFFLOADED = (1.0, 1.4, 1.8, 2.2), (1.0, 1.9, 2.9, 3.9)  # a pass's cost by depth


def share_of_the_best(auto, rate, costs, passes, hiccups=0.0, cold=0.0):
    """Tokens a second, expected from the depths chosen, over those of the best fixed depth."""
    rng, tokens, seconds = random.Random(0), 0.0, 0.0
    expected = [sum(rate**place for place in range(depth + 1)) for depth in range(len(costs))]
    for index in range(passes):
        depth, kept = auto.choose(1), 1
        while kept <= depth and rng.random() < rate:
            kept += 1
        took = costs[depth] * (1 + cold * 0.8**index) + 50 * (rng.random() < hiccups)
        auto.observe([Completion(0, [0] * kept, [0] * depth)], took)
        tokens, seconds = tokens + expected[depth], seconds + costs[depth]
    return tokens / seconds / max(gain / cost for gain, cost in zip(expected, costs, strict=True))


@pytest.mark.parametrize("costs", [RESIDENT, OFFLOADED])
@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5, 0.7, 0.9])
def test_it_comes_near_the_best_fixed_depth_though_some_passes_are_held_up(rate, costs):
    assert share_of_the_best(AutoDepth(3), rate, costs, 1000, hiccups=0.03) > 0.97


@pytest.mark.parametrize("costs", [RESIDENT, OFFLOADED])
@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_slow_first_passes_do_not_settle_the_depth(rate, costs):
    assert share_of_the_best(AutoDepth(3), rate, costs, 1000, cold=2.0) > 0.97


def test_a_depth_that_was_timed_on_a_cold_cache_is_timed_again():
    """Every other proposal is right. Depth 1 loses to plain passes on its first timings, and wins by 12% later."""
    auto, rng = AutoDepth(3), random.Random(0)
    for index in range(170):
        depth = auto.choose(1)
        misses = depth * 0.4 * 0.9**index + (depth + 1) * rng.uniform(0, 0.1)
        auto.observe([Completion(0, [0] * (1 + min(depth, index % 2)), [0] * depth)], 1 + 0.3 * depth + misses)
    assert auto.passes_by_depth[1] > 120


def test_a_useless_draft_costs_a_short_text_few_passes():
    auto = AutoDepth(3)
    assert share_of_the_best(auto, 0.0, OFFLOADED, 128) > 0.97
    assert auto.passes_by_depth[3] == 0


def test_it_stops_drafting_and_starts_again_as_the_text_changes():
    auto = AutoDepth(3)
    for rate, depth in ((0.95, 3), (0.05, 0), (0.95, 3)):
        share_of_the_best(auto, rate, RESIDENT, 400)
        assert auto.choose(1) == depth


def test_passes_of_another_number_of_slots_are_timed_anew():
    auto = AutoDepth(3)
    share_of_the_best(auto, 1.0, RESIDENT, 20)
    assert (auto.choose(1), auto.choose(2)) == (3, 0)
