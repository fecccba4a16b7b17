from xml.etree import ElementTree

import pytest

from tapgate.tools.bench.chart import render_chart
from tapgate.tools.bench.profile import kernel_times
from tapgate.tools.bench.ratios import document, targets
from tapgate.tools.bench.results import (
    LLAMA_BENCH,
    LLAMA_SERVER,
    OURS,
    Decode,
    Figure,
    KernelTime,
    Load,
    Prefill,
    Results,
)
from tapgate.tools.bench.tables import render_tables
from tapgate.tools.bench.traffic import step_bytes
from tapgate.tools.bench.workload import Workload
from tapgate.tools.fixture import tiny_model


def about(median):
    return Figure.of([0.9 * median, median, 3 * median])


@pytest.fixture
def results():
    decode = [
        Decode(OURS, 0, 0, about(500), about(2), step_bytes=3 * 10**9),
        Decode(OURS, 32768, 0, about(400), about(2.5)),
        Decode(OURS, 0, 1, about(600), about(3), 100, 80),
        Decode(OURS, 0, 2, about(750), about(3.2), 100, 70),
        Decode(OURS, 0, 2, about(300), about(4), 100, 10, sampled=True),
        Decode(OURS, 0, 0, about(1100), about(3.6), slots=4),
        Decode(OURS, 0, 3, about(735), about(3.1), 100, 70, auto=True),
        Decode(LLAMA_BENCH, 0, 0, about(200)),
        Decode(LLAMA_SERVER, 0, 2, about(240)),
        Decode(LLAMA_SERVER, 0, 3, about(250)),
    ]
    prefill = [Prefill(OURS, 4096, 0, about(12000)), Prefill(OURS, 4096, 2, about(11640))]
    prefill += [Prefill(LLAMA_BENCH, 4096, 0, about(8000)), Prefill(LLAMA_SERVER, 4096, 0, about(9000))]
    return Results("<script>&\x1b[2J.gguf", "GPU", "random", copy_bytes_per_s=3e12, decode=decode, prefill=prefill)


def test_targets_are_ratios_of_medians(results):
    found = targets(results)
    assert [target.value for target in found] == pytest.approx([2.5, 3, 1.5, 0.8, 0.8, 1.5, 0.03, 2.2, 0.98])
    assert [target.met for target in found] == [False, True, False, False, False, False, True, True, True]


def test_our_offloaded_draft_counts_only_against_a_llama_cpp_that_drafted(results):
    results.loads = [Load("", n_cpu_moe=1, chunk=4096, card_bytes=1, host_bytes=1, load_s=1, warm_up_s=1)]
    assert targets(results)[-2].value == 750 / 250
    results.decode = [case for case in results.decode if case.engine != LLAMA_SERVER]
    assert targets(results)[-2].value == 500 / 200


def test_a_target_with_a_side_missing_is_neither_met_nor_missed(results):
    results.decode, results.prefill = results.decode[:1], []
    assert {target.met for target in targets(results)} == {None}


def test_each_case_carries_its_ratios(results):
    plain, deep, _, drafted, *_ = document(results)["decode"]
    assert (plain["gb_per_s"], plain["of_copy_rate"], plain["over_llama"]) == pytest.approx((1500, 0.5, 2.5))
    assert deep["of_shallow"] == pytest.approx(0.8)
    ratios = [drafted[key] for key in ("acceptance", "gain", "pass_in_plain_steps", "over_llama")]
    assert ratios == pytest.approx([0.7, 1.5, 1.6, 750 / 240])


def test_a_file_name_stays_text_in_table_and_chart(results):
    text = render_tables(results)
    assert "\x1b" not in text and "500 (450-1,500)" in text
    chart = ElementTree.fromstring(render_chart(results))
    assert r"<script>&\x1b[2J.gguf on GPU" in chart.itertext()
    assert len(chart.findall("{*}circle")) == 5 + 4


def test_an_overlap_is_not_charged_to_the_kernel():
    one_pass = [(0, 10, "a_kernel"), (2, 14, "b_kernel"), (20, 26, "a_kernel")]
    spans = one_pass + [(start + 100, end + 100, name) for start, end, name in one_pass]
    assert kernel_times(spans, {"a_kernel": [2048, 64]}, passes=2) == [
        KernelTime("a, 2.00 KiB", 1, 10, 2048),
        KernelTime("a, 64 B", 1, 6, 64),
        KernelTime("b", 1, 4, None),
    ]


def test_a_kernel_that_starts_before_an_earlier_launch_keeps_its_own_size():
    spans = [(5, 20, "a_kernel"), (0, 5, "a_kernel")]
    assert kernel_times(spans, {"a_kernel": [2048, 64]}, passes=1) == [
        KernelTime("a, 2.00 KiB", 1, 15, 2048),
        KernelTime("a, 64 B", 1, 5, 64),
    ]


def test_step_bytes_count_chosen_experts_and_grow_with_the_cache(tmp_path):
    few, many = (tiny_model(tmp_path / f"{n}.gguf", "F32", experts=n, experts_used=2) for n in (4, 8))
    spec = few.spec
    assert step_bytes(many, 0) - step_bytes(few, 0) == spec.layers * 4 * spec.width * 4  # only the routers grow
    assert step_bytes(few, 10) - step_bytes(few, 0) == 10 * 2 * spec.kv_heads * spec.head_dim * 2


def test_a_given_prompt_is_cut_or_repeated():
    work = Workload(9, (0, 2, 7), (), 0, 1, 4, 1, texts=((1, 2, 3), (4,)))
    assert [work.prompt(length) for length in work.lengths] == [[1, 2, 3], [1, 2], [1, 2, 3, 1, 2, 3, 1]]
    assert work.prompt(0, 1) == [4]
