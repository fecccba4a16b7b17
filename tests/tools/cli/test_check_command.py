import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from gguf_edits import draft_only

from tapgate.refsets.defaults import MODEL
from tapgate.tools.cli import main
from tapgate.tools.fixture import tiny_model


def check(*args):
    return CliRunner().invoke(main, ["check", *map(str, args)])


def test_describes_a_good_file():
    result = check(MODEL)
    facts = {line[:16].strip(): line[17:] for line in result.stdout.splitlines()[1:]}
    assert result.exit_code == 0
    assert facts["architecture"] == "qwen35moe"
    assert facts["types"].startswith("Q8_0 x34 (5.11 MiB), Q4_K x10")
    assert facts["tokenizer"] == "gpt2, pre-tokenizer qwen35, 1,024 tokens"
    assert (facts["chat template"], facts["can run"], facts["can draft"]) == ("no", "yes", "yes")


def test_goes_on_past_bad_files(plain, file, tmp_path):
    file.keys["general.architecture"] = "llama"
    result = check(tmp_path / "absent", file.write(tmp_path / "llama"), plain.path, "--json")
    absent, llama, good = json.loads(result.stdout)["files"]
    assert result.exit_code == 2
    assert (absent["can_run"], absent["reason"]) == (False, "no such file or directory")
    assert not llama["can_run"] and llama["architecture"] == "llama" and llama["types"] == good["types"]
    assert good["can_run"] and good["can_draft"] and good["chat_template"] and good["spec"]["width"] == 256


def test_a_file_that_can_only_run_or_only_draft_is_no_error(file, tmp_path):
    trunk = file.copy()
    trunk.drop("blk.2.")
    draft_only(file)
    result = check(trunk.write(tmp_path / "trunk"), file.write(tmp_path / "draft"))
    assert result.exit_code == 0
    assert "can draft      no: the header declares a NextN layer" in result.stdout
    assert "can run        no: the file holds only a draft" in result.stdout


def test_text_from_the_file_cannot_drive_the_terminal(file, tmp_path):
    file.keys["general.architecture"] = "x\x1b[2J\n  can run        yes"
    file.keys["tokenizer.ggml.pre"] = "{0}\x07" * 10_000
    output = check(file.write(tmp_path / "a\x1b")).stdout
    assert all(line.isprintable() and len(line) < 300 for line in output.split("\n"))
    assert "\n  can run        yes" not in output


@pytest.mark.parametrize(("dimensions", "cause"), [({"head_dim": 96}, "96 wide"), ({"width": 80}, "multiple of 32")])
def test_dimensions_that_the_kernels_do_not_take_cannot_run(tmp_path, dimensions, cause):
    result = check(tiny_model(tmp_path / "m", **dimensions).path)
    assert result.exit_code == 2 and cause in result.stdout


def test_needs_a_file():
    assert check().exit_code == 2


def test_imports_nothing_heavy():
    code = (
        "import sys; from tapgate.tools.cli import main\n"
        "try: main(['check', sys.argv[1]])\n"
        "finally: print('loaded', sorted({'torch', 'triton', 'gguf'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-P", "-c", code, MODEL], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("loaded []\n")
