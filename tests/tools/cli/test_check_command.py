import json
import os
import shutil
import subprocess
import sys

import pytest
from checkpoints import MOE_CONFIG, random_checkpoint, save, save_tokenizer
from click.testing import CliRunner
from gguf_edits import draft_only

from tapgate.refsets.defaults import MODEL
from tapgate.tools.cli import main
from tapgate.tools.fixture import tiny_model

ENGINE_COMMANDS = [["plan"], ["generate", "--tokens", "1"], ["gate"], ["gate", "mutants"], ["bench"]]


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
    assert "can be judged  yes\n  can run        no" in result.stdout


@pytest.fixture
def checkpoint(plain, tmp_path):
    return save_tokenizer(plain.metadata, save(random_checkpoint(), tmp_path / "hf", MOE_CONFIG))


def test_a_checkpoint_can_be_judged_and_cannot_run(checkpoint):
    result = check(checkpoint, "--json")
    (found,) = json.loads(result.stdout)["files"]
    assert result.exit_code == 0
    assert (found["format"], found["can_judge"], found["can_run"], found["can_draft"]) == ("hf", True, False, True)
    assert "reads only GGUF" in found["reason"] and found["judge_reason"] is None
    assert found["types"]["BF16"]["tensors"] == 55 and found["tokenizer"]["tokens"] == 288


def test_an_unknown_scheme_cannot_be_judged(checkpoint):
    save(random_checkpoint(), checkpoint, MOE_CONFIG | {"quantization_config": {"quant_method": "bitsandbytes"}})
    result = check(checkpoint)
    assert result.exit_code == 2 and "can be judged  no: quantization method 'bitsandbytes'" in result.stdout


def test_a_damaged_tokenizer_does_not_stop_the_judging(checkpoint):
    (checkpoint / "tokenizer.json").write_text("{")
    result = check(checkpoint)
    assert result.exit_code == 0 and "notice         tokenizer.json: not JSON" in result.stdout


@pytest.mark.parametrize("command", ENGINE_COMMANDS)
def test_commands_that_need_our_engine_refuse_a_checkpoint(checkpoint, command):
    result = CliRunner().invoke(main, [*command, "-m", str(checkpoint)])
    assert result.exit_code == 2 and "reads only GGUF files, and this model is a checkpoint" in result.stderr


@pytest.fixture(scope="module")
def qwen4exp(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("qwen4exp") / "m.gguf", architecture="qwen4exp")


def test_qwen4exp_can_be_judged_and_cannot_run(qwen4exp):
    result = check(qwen4exp.path)
    assert result.exit_code == 0 and "notice" not in result.stdout
    assert "can be judged  yes\n  can run        no: tapgate's engine does not run qwen4exp" in result.stdout
    assert "a budget of 8 keys, in blocks of 4" in result.stdout and "can draft      yes" in result.stdout


def test_warns_of_the_converters_dense_attention(tmp_path):
    result = check(tiny_model(tmp_path / "m", architecture="qwen4exp", key_blocks=(0, 0, 0)).path)
    assert result.exit_code == 0 and "compress_ratios is 0 for 1 of 1 attention layers" in result.stdout


@pytest.mark.parametrize("command", ENGINE_COMMANDS)
def test_commands_that_need_our_engine_refuse_qwen4exp_by_name(qwen4exp, command):
    result = CliRunner().invoke(main, [*command, "-m", str(qwen4exp.path)])
    assert result.exit_code == 2 and "does not run qwen4exp" in result.stderr


def test_names_that_are_not_utf8(plain, checkpoint, tmp_path):
    latin1 = os.fsdecode(b"mod\xe8le")
    (checkpoint / "model.safetensors").rename(checkpoint / f"{latin1}.safetensors")
    paths = checkpoint.rename(tmp_path / latin1), shutil.copy(plain.path, tmp_path / f"{latin1}.gguf")
    assert check(*paths).stdout.count("can be judged  yes") == 2
    assert [found["path"] for found in json.loads(check(*paths, "--json").stdout)["files"]] == list(map(str, paths))


def test_needs_a_file():
    assert check().exit_code == 2


def test_imports_nothing_heavy(checkpoint):
    code = (
        "import sys; from tapgate.tools.cli import main\n"
        "try: main(['check', *sys.argv[1:]])\n"
        "finally: print('loaded', sorted({'torch', 'triton', 'gguf'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-P", "-c", code, MODEL, checkpoint], capture_output=True, text=True, check=True
    )
    assert done.stdout.endswith("loaded []\n")
