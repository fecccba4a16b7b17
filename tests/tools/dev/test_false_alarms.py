"""A quick sample of the false-alarm count, and the tool's own bookkeeping."""

import itertools
import random
import re
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from oracle_support import embedded

from tapgate.gates.compare import compare
from tapgate.gates.oracle.forward import forward
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.spec import Yarn
from tapgate.tools import false_alarms
from tapgate.tools.adapters import record
from tapgate.tools.adapters.engine import adapter_named
from tapgate.tools.dev.false_alarms import engines
from tapgate.tools.dev.false_alarms.cases import LEVELS, TEXTS, SeededCase
from tapgate.tools.dev.false_alarms.models import FIXTURES, quantize_with_mlx, write_checkpoint, write_fixture
from tapgate.tools.fixture import tiny_model


def count(arguments, *more):
    return CliRunner().invoke(false_alarms.command, ["--device", "cpu", *arguments.split(), *map(str, more)])


def test_the_cases_cover_every_text_and_level_and_all_lengths():
    cases = [SeededCase.drawn(embedded(), seed, 2000) for seed in range(200)]
    assert {(case.text, case.level) for case in cases} == {(text, level) for text in TEXTS for level in LEVELS}
    assert {1, 2000} <= {len(case.prompt) for case in cases}
    assert all(128 <= len(SeededCase.drawn(embedded(), seed, 400, min_rows=128).prompt) <= 400 for seed in range(50))


@pytest.mark.parametrize(
    ("engine", "needs", "first", "runs"),
    [
        ("emulated", "torch", 0, 8),
        ("llama.cpp", "llama_cpp", 2, 3),
        ("llama.cpp-fa", "llama_cpp", 7, 3),
        ("transformers", "transformers", 12, 3),
        ("mlx", "mlx_lm", 17, 3),
        ("mlx-4bit", "mlx_lm", 22, 3),
    ],
)
def test_right_engines_raise_no_alarm(engine, needs, first, runs):
    pytest.importorskip(needs)
    result = count(f"--engine {engine} -n {runs} --seed {first} --max-rows 64 --fixtures")
    assert result.exit_code == 0, result.output
    assert all(f"{name}.gguf" in result.output for name in FIXTURES)
    assert f"0 of {runs} prompts raised an alarm" in result.output and "closest row band: 0." in result.output


def test_quiet_channels_that_ggml_rounds_to_zero_are_not_a_missing_gain(tmp_path):
    pytest.importorskip("llama_cpp")
    model, rng = write_fixture(tmp_path, "outliers"), random.Random(1)
    case = SeededCase(129, "random tokens", tuple(rng.randrange(1024) for _ in range(128)), None, "some taps", False)
    taps, _ = engines.llama_cpp(model, case, engines.Setup())
    result = compare(case.seen(taps, model.spec), model, blind_spots=False)
    assert not result.findings and result.data["margins"]["known fault"]["share"] < 0.7


def test_mlx_rounds_a_scaled_code_before_its_bias_cancels_it(tmp_path):
    pytest.importorskip("mlx_lm")
    model = open_model(quantize_with_mlx(tmp_path, write_checkpoint(tmp_path, embedded())))
    network = adapter_named("mlx").load(model, "cpu", "bf16", lambda line: None)
    result = compare(record(network, model, range(300, 306)), model, blind_spots=False)
    [cell] = (
        cell for cell in result.data["heat"]["Taps follow from their inputs"] if cell["tap"] == "model.input_embed"
    )
    assert result.passed and cell["ratio"] < 0.2


def test_a_checkpoint_that_is_made_of_a_gguf_file_holds_the_same_model(tmp_path):
    model = write_fixture(tmp_path, "realistic-dense")
    ours, theirs = (
        forward(own, [1, 2, 3])["h_nextn"] for own in (model, open_model(write_checkpoint(tmp_path, model)))
    )
    assert (ours - theirs).norm() < 0.03 * ours.norm()


def test_a_model_that_a_checkpoint_cannot_hold_is_refused(tmp_path):
    with pytest.raises(BadInput, match="give its checkpoint with -m"):
        write_checkpoint(tmp_path, tiny_model(tmp_path / "scaled.gguf", yarn=Yarn(4.0, 4096)))


def test_no_run_starts_after_the_time_is_up(monkeypatch):
    clock = itertools.chain([0, 1], itertools.repeat(99))
    monkeypatch.setattr(false_alarms, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert "0 of 1 prompts" in count("--engine emulated -n 5 --max-rows 1 --seconds 9").output


def test_an_alarm_is_counted_with_its_seed_and_a_log_is_resumed(monkeypatch, tmp_path):
    seeds = []

    def faulty(model, case, setup):
        seeds.append(case.seed)
        taps, how = engines.emulated(model, case, setup)
        for own in taps.taps:
            if case.seed == 1 and "model.input_embed" in own:
                own["model.input_embed"] = own["model.input_embed"] * 2
        return taps, how

    monkeypatch.setitem(engines.ENGINES, "emulated", faulty)
    first, second = (count(f"--engine emulated --seed 1 -n {n} --max-rows 1 --log", tmp_path / "log") for n in (1, 2))
    assert first.exit_code == second.exit_code == 1 and seeds == [1, 2]
    assert "ALARM --engine emulated --seed 1" in first.output and "1 of 2 prompts raised" in second.output
    assert re.search(r"\| emulated +\| +1-2 \| +2 \| +2 \| +1 \| +0 \| +1 \|", second.output)


def test_a_file_that_is_no_log_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("my notes\n")
    result = count("--log", path)
    assert result.exit_code == 2 and "is not a log of runs" in result.stderr and path.read_text() == "my notes\n"
