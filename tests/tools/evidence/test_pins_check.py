from datetime import date

import pytest
from ci_support import ROOT, History
from click.testing import CliRunner

from tapgate.model.errors import BadInput
from tapgate.tools.cli import main
from tapgate.tools.evidence.pins import PINS, check_pins, read_pins

TODAY = date(2026, 3, 5)
OLD = "# PIN(2026-03-01): twice the bound\n"
NEW = "# PIN(2026-03-05): long rows need it\n"
SMALLER = "# Looser: smaller.\n"


@pytest.mark.parametrize(
    ("before", "after", "accepted"),
    [
        (OLD + "A = 4", OLD + "A = 2.0", True),
        (OLD + "A = 4", OLD + "A: float = 2**2", True),
        (OLD + "A = 4", OLD + "A = 8", False),
        (OLD + "A = 2**-24", OLD + "A = 2**-23", False),
        (OLD + "A = 4", NEW + "A = 8", True),
        (OLD + "A = 4", OLD + "A = 8  " + NEW, True),
        (OLD + "A = 4", OLD + "# PIN(2026-03-05):\nA = 8", False),
        (OLD + "A = 4", "# PIN(2026-03-05): twice the bound\nA = 8", False),
        (OLD + "A = 4", "# PIN(2026-03-01): other words\nA = 8", False),
        (OLD + "A = 4", OLD + "# PIN(2026-03-01): once more that day\nA = 8", True),
        (OLD + "A = 4", "# PIN(2026-02-01): older\nA = 8", False),
        (OLD + "A = 4", "# PIN(2027-01-01): future\nA = 8", False),
        (OLD + "A = 4", OLD + "# PIN(2026-02-31): no such day\nA = 8", False),
        (OLD + "A = 4", NEW + "B = 1\n" + OLD + "A = 8", False),
        (OLD + "A = 4", OLD + "RENAMED = 8", False),
        (OLD + "A = 4", OLD + "RENAMED = 4", True),
        (OLD + "A = 4", OLD + "A = float('inf')", False),
        (OLD + "A = 4", OLD + SMALLER + "A = 8", False),
        (OLD + SMALLER + "A = 4", OLD + SMALLER + "A = 8", True),
        (OLD + SMALLER + "A = 4", OLD + SMALLER + "A = 2", False),
        (OLD + "A = {'f16': 1, 'f32': 2}", OLD + "A = {'f32': 1, 'f16': 1}", True),
        (OLD + "A = {'f16': 1, 'f32': 2}", OLD + "A = {'f16': 2, 'f32': 1}", False),
        (OLD + "A = 4\n" + OLD + "B = 1 / A", OLD + "A = 2\n" + OLD + "B = 1 / A", False),
        ("", NEW + "A = 8", True),
        ("", "A = 8", False),
    ],
)
def test_loosening_needs_a_new_pin_and_reason(before, after, accepted):
    assert (check_pins(before.encode(), after.encode(), TODAY) == []) is accepted


@pytest.mark.parametrize("source", [b"A = (", b"A = 1\nA *= 2", b"if True:\n    A = 2"])
def test_what_cannot_be_checked_is_refused(source):
    with pytest.raises(BadInput):
        read_pins(source)


def test_every_real_pin_is_stamped():
    pins = read_pins((ROOT / PINS).read_bytes())
    assert pins and all(pin.stamps for pin in pins.values())


def test_command_compares_with_the_base(tmp_path, monkeypatch):
    history = History(tmp_path)
    base = history.commit({PINS: OLD + "A = 4\n"})
    history.commit({PINS: OLD + "A = 8\n"})
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["evidence", "pins", "--base", base])
    assert result.exit_code == 1 and "A went from 4 to 8" in result.stdout
    history.write({PINS: "\ufeff" + (NEW + "A = 8\n").replace("\n", "\r\n")})
    assert CliRunner().invoke(main, ["evidence", "pins", "--base", base]).exit_code == 0
