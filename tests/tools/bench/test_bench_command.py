import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from tapgate.model.files.gguf.types import TYPES
from tapgate.model.generate.speculative import Decoder
from tapgate.tools.cli import main
from tapgate.tools.fixture import tiny_model

SMALL = ["--tokens", "5,6", "-n", "2", "-r", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("bench") / "m.gguf", "F16", recurrent=(False,), experts=0).path


def bench(*args):
    return CliRunner().invoke(main, ["bench", *map(str, args)])


def test_measures_every_kind_of_case(model, llama, tmp_path):
    chart, saved = tmp_path / "new" / "chart.svg", tmp_path / "bench.json"
    cases = ["-d", "0,3", "--mtp", "1", "--prefill", "3", "-np", "2", "--llama", llama, "--llama-mtp", "1"]
    done = bench("-m", model, *SMALL, *cases, "--chart", chart, "--save", saved, "--json")
    assert done.exit_code == 0, done.output
    found = json.loads(done.stdout)
    assert found == json.loads(saved.read_text())
    ours = {
        (c["context"], c["depth"], c["slots"], c["sampled"]): c for c in found["decode"] if c["engine"] == "tapgate"
    }
    greedy = {(context, depth, 1, False) for context in (0, 3) for depth in (0, 1)}
    assert set(ours) == greedy | {(0, 1, 1, True), (0, 0, 2, False)}
    assert all(bool(case["drafted"]) == bool(case["depth"]) for case in ours.values())
    assert all(ours[key]["over_llama"] > 0 for key in greedy)
    two = ours[0, 0, 2, False]
    assert two["tokens_per_s"]["median"] * two["pass_ms"]["median"] == pytest.approx(2000)
    assert [case["depth"] for case in found["prefill"] if case["engine"] == "tapgate"] == [0, 1]
    assert len(found["loads"]) == 2
    assert "Over llama.cpp" in done.stderr and ElementTree.parse(chart).findall("{*}polyline")


def test_profiles_and_keeps_our_figures_when_llama_cpp_fails(model, llama, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULT", "no model")
    cases = ["-d", "0", "--mtp", "0", "--prefill", "0", "-np", "1", "--llama", llama, "--llama-mtp", "none"]
    done = bench("-m", model, *SMALL, *cases, "--profile", "--json")
    assert done.exit_code == 2
    found = json.loads(done.stdout)
    assert len(found["decode"]) == 1 and "failed to load model" in found["notices"][0]
    (profile,) = found["profiles"]
    moved = sum(kernel["bytes"] or 0 for kernel in profile["kernels"])
    assert moved == pytest.approx(found["decode"][0]["step_bytes"], rel=0.25)
    assert "Floor, us" in done.stderr


def test_nothing_is_timed_after_a_profile(model):
    done = bench("-m", model, *SMALL, "-d", "0", "--mtp", "1", "--prefill", "0", "-np", "2", "--profile", "--json")
    assert done.exit_code == 0
    timed, _, later = done.stderr.partition("profiling")
    cases = ("context, draft off", "context, draft on", "2 slots\n")
    assert [(case in timed, case in later) for case in cases] == [(True, False)] * 3
    found = json.loads(done.stdout)
    assert [each["title"] for each in found["profiles"]] == [f"Pass of depth {depth} at context 0" for depth in (0, 1)]
    assert len(found["loads"]) == 2


def test_auto_is_measured_beside_its_deepest_depth_and_held_to_the_best(model):
    done = bench("-m", model, *SMALL, "-d", "0", "--mtp", "auto", "--prefill", "0", "--json")
    found = json.loads(done.stdout)
    rates = {(c["depth"], c["auto"]): c["tokens_per_s"]["median"] for c in found["decode"] if not c["sampled"]}
    assert found["targets"][-1]["value"] == rates.pop((3, True)) / max(rates.values())
    assert set(rates) == {(0, False), (3, False)} and "| auto" in " ".join(done.stderr.split())


def test_an_expert_cache_has_a_hit_rate_and_meets_llama_cpps_own(llama, tmp_path):
    path = tiny_model(tmp_path / "m.gguf", "F16", recurrent=(False,), experts=3, experts_used=2).path
    cases = ["-d", "0", "--mtp", "0", "--prefill", "0", "--llama", llama, "--n-cpu-moe", "1", "--expert-cache"]
    found = json.loads(bench("-m", path, *SMALL, *cases, "--json").stdout)
    ours, *theirs = found["decode"]
    assert 0.5 <= ours["cache_hit_rate"] <= 1
    servers = ["llama-server", "llama-server, cached", "llama-server, cached, with CPU"]
    assert [case["engine"] for case in theirs] == ["llama-bench", *servers]
    log = map(json.loads, (llama / "log.jsonl").read_text().splitlines())
    assert [" ".join(entry["argv"]).count("--moe-cache-") for entry in log if "argv" in entry] == [0, 0, 1, 2]
    assert found["targets"][-2]["value"] == ours["tokens_per_s"]["median"] / 100


@pytest.mark.parametrize("context", ["0", "3"])
def test_a_case_finds_no_experts_left_by_the_one_before(tmp_path, context):
    path = tiny_model(tmp_path / "m.gguf", "F16", recurrent=(False,), experts=16, experts_used=2).path

    def hit_rate_at_depth_2(depths):
        cases = ["-d", context, "--mtp", depths, "-np", "1", "--prefill", "0", "--n-cpu-moe", "1", "--expert-cache"]
        decode = json.loads(bench("-m", path, *SMALL, *cases, "--json").stdout)["decode"]
        return next(case["cache_hit_rate"] for case in decode if case["depth"] == 2)

    assert hit_rate_at_depth_2("1,2") == hit_rate_at_depth_2("2") < 1


def test_a_prefill_case_starts_with_an_empty_expert_cache(tmp_path, monkeypatch):
    path = tiny_model(tmp_path / "m.gguf", "F16", recurrent=(False,), experts=3, experts_used=2).path
    cases = ["-d", "0", "--mtp", "0", "-np", "1", "--prefill", "3", "--n-cpu-moe", "1", "--expert-cache"]
    held, start = [], Decoder.start

    def counting(decoder, *args):
        owners = decoder.engine.caches.experts.owners
        before, text = int(owners.count_nonzero()), start(decoder, *args)
        held.append((before, int(owners.count_nonzero())))
        return text

    monkeypatch.setattr(Decoder, "start", counting)
    assert bench("-m", path, *SMALL, *cases).exit_code == 0
    (_, left_by_decode), (found_by_prefill, _) = held
    assert found_by_prefill == 0 < left_by_decode


def test_times_every_type():
    done = bench("--types", "-r", "1", "--json")
    assert [case["type"] for case in json.loads(done.stdout)["types"]] == list(TYPES)


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (["--mtp", "9"], 2, "from 0 to 8"),
        (["-d", "4x"], 2, "'4x' is not a number"),
        (["-d", "none", "--prefill", "0"], 2, "nothing to measure"),
        (["--gpu-memory", "1M"], 2, "GPU floor"),
        (["--llama-mtp", "2"], 2, "need --llama"),
        (["--types", "--profile"], 2, "leave out"),
        (["--llama", "nowhere"], 69, "no program llama-bench"),
    ],
)
def test_refuses_before_loading(model, args, code, cause):
    done = bench("-m", model, *args)
    assert (done.exit_code, cause in done.stderr, "loading" in done.stderr) == (code, True, False)


def test_refuses_to_draft_without_a_draft_and_to_write_over_the_model(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", has_draft=False).path
    assert "needs a draft" in bench("-m", path, "--mtp", "2").stderr
    assert "will not write" in bench("-m", path, "--chart", path).stderr
