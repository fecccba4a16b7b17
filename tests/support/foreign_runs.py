"""Running `dump` and `compare` on another engine, and steps for it to take."""

import json

import torch
from click.testing import CliRunner

from tapgate.refsets import Recorder
from tapgate.tools.cli import main

EOS = 511  # of the tiny fixtures. It cuts qwen4exp's n-grams
# The tiny qwen4exp is sparse from position 11. Position 23 completes a block of keys, is rejected, and comes again.
PROMPT = [*range(40, 49), EOS, *range(50, 60)]
# Two slots in turn. Each rejects rows that complete a block, and completes it again with other tokens.
DETOURS = [
    (PROMPT[:14], {"slot": 1}),
    (PROMPT[5:], {"slot": 0}),
    ([7, 8, 9, 10], {"slot": 1, "keep": 1}),
    ([EOS, 12], {"slot": 0, "keep": 0}),
    ([13, 14], {"slot": 1}),
    ([15], {"slot": 0}),
]


def tapgate(*arguments, **environment):
    return CliRunner().invoke(main, [*map(str, arguments), "--device", "cpu"], env=environment, catch_exceptions=False)


def tokens(ids):
    return "--tokens", ",".join(map(str, ids))


def report_of(*arguments):
    """`compare`'s report."""
    result = tapgate("compare", "--no-blind-spots", "--json", *arguments)
    assert result.exit_code in (0, 1), result.output
    report = json.loads(result.stdout)
    assert report["verdict"] == ("pass", "fail")[result.exit_code]
    assert bool(report["findings"]) == bool(result.exit_code)
    return report


def faults_in(*arguments):
    """The first tap of each of `compare`'s findings. There is none only in a pass."""
    return [finding["tap"] for finding in report_of(*arguments)["findings"]]


def recorded(folder, steps, pairing=None):
    """A set that holds only steps, for `dump --like`."""
    recorder = Recorder(pairing=pairing)
    for ids, details in steps:
        with recorder.step(ids, **details):
            recorder.tap("anything", torch.zeros(1))
    recorder.save(folder)
    return recorder
