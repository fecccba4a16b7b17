"""A quick sample of the false-alarm count, and the tool's own bookkeeping."""

import pytest
from click.testing import CliRunner
from oracle_support import embedded

from tapgate.model.errors import BadInput
from tapgate.tools import false_alarms
from tapgate.tools.dev.false_alarms import engines
from tapgate.tools.dev.false_alarms.cases import LEVELS, TEXTS, Case


def count(arguments, *more):
    return CliRunner().invoke(false_alarms.command, [*arguments.split(), "--device", "cpu", *map(str, more)])


def test_the_cases_cover_every_text_and_level_and_all_lengths():
    cases = [Case.drawn(embedded(), seed, 2000) for seed in range(200)]
    assert {(case.text, case.level) for case in cases} == {(text, level) for text in TEXTS for level in LEVELS}
    assert {1, 2000} <= {len(case.prompt) for case in cases}


@pytest.mark.parametrize(("engine", "seeds"), [("emulated", 10), ("llama.cpp", 3), ("llama.cpp-fa", 3)])
def test_right_engines_raise_no_alarm(engine, seeds):
    result = count(f"--engine {engine} -n {seeds} --seed {seeds + len(engine)} --max-rows 100 --fixtures")
    assert result.exit_code == 0, result.output
    assert f"0 of {seeds} prompts raised an alarm" in result.output and "closest row band: 0." in result.output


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


def test_a_file_that_is_no_log_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("my notes\n")
    assert isinstance(count("--log", path).exception, BadInput) and path.read_text() == "my notes\n"
