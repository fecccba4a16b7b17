import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from tapgate.gates.instrumented import load
from tapgate.gates.request import Request
from tapgate.gates.schedule.baseline import plain_run
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import open_model
from tapgate.model.generate.sampling_params import GREEDY
from tapgate.model.generate.sequence import Generation
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.refsets.defaults import MODEL
from tapgate.tools.cli import main
from tapgate.tools.cli.stream_text import Printer, TextJob, decode


def generate(model, *args, code=0):
    result = CliRunner().invoke(main, ["generate", "-m", str(model.path), "-c", "32", *args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def document(model, *args):
    return json.loads(generate(model, "--json", *args).stdout)


def test_the_files_sampling_keeps_the_draft_on_and_a_seed_gives_the_same_tokens_at_any_depth(narrow):
    flags = ("-p", "ab", "-n", "10", "--seed", "7", "--presence-penalty", "1.5")
    plain, deep = document(narrow, *flags, "--mtp", "0"), document(narrow, *flags, "--mtp", "8")
    assert deep["tokens"] == plain["tokens"] and len(plain["tokens"]) == 10
    assert (plain["drafted"], plain["draft_off"]) == (0, "--mtp 0 was given")
    assert deep["drafted"] >= deep["accepted"] == 9 - deep["results"][0]["passes"] > 0
    assert len(deep["acceptance_by_depth"]) == 8
    assert deep["passes_by_depth"] is None
    auto = document(narrow, *flags, "--mtp", "auto")
    assert auto["tokens"] == plain["tokens"] and min(auto["passes_by_depth"][:2]) >= 2
    assert deep["sampling"]["top_k"] == {"value": 20, "source": "general.sampling.top_k"}


def test_more_prompts_than_slots_stream_in_order_and_each_as_it_would_alone(narrow):
    flags = ("-n", "3", "--temp", "0", "--mtp", "1")
    first, second = (result["text"] for result in document(narrow, "-p", "a", "-p", "k", *flags)["results"])
    result = generate(narrow, "-p", "a", "-p", "k", "-p", "a", "--parallel", "2", *flags)
    assert first != second
    assert result.stdout == f"--- prompt 1 ---\n{first}\n--- prompt 2 ---\n{second}\n--- prompt 3 ---\n{first}\n"
    assert "drafted 3, accepted 3 (100%); by depth 3/3" in result.stderr and "tokens/s" in result.stderr


@pytest.mark.parametrize(
    ("args", "lines"),
    [
        (("--tokens", "5", "-n", "1"), ["draft: on, depth 3 at most", "no proposals, because -n 1 leaves no token"]),
        (("--tokens", "5", "-n", "3"), ["no proposals, because --mtp auto chose only plain passes"]),
        (("--tokens", "5,6,7", "-c", "4"), ["a drafted pass takes 4 positions, and the prompt leaves 1", "is full"]),
        (("--tokens", "5,6,7", "-c", "3"), ["the context of 3 is full", "generated 1, no decode pass"]),
    ],
)
def test_one_line_says_why_there_were_no_proposals(narrow, args, lines):
    said = generate(narrow, *args, "--temp", "0").stderr
    assert [line for line in lines if line not in said] == []


def test_a_file_with_no_draft_runs_plain_and_says_why(draftless):
    assert f"draft: off, because {draftless.no_draft_reason}" in generate(draftless, "-p", "a", "-n", "2").stderr
    assert "--mtp 2 needs a draft" in generate(draftless, "-p", "a", "--mtp", "2", code=2).stderr


def test_chat_wraps_the_prompt(narrow):
    (result,) = document(narrow, "--chat", "-p", "hi", "-n", "1", "--mtp", "0")["results"]
    assert Tokenizer(narrow.metadata).decode(result["prompt_tokens"]).startswith("<|im_start|>user\nhi<|im_end|>")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("--tokens", "1,512"), "token 512 is outside the vocabulary"),
        (("--tokens", "-1"), "token -1 is outside the vocabulary"),
        (("--tokens", "1,x"), "'x' is not one"),
        (("-p", ""), "the prompt is empty"),
        (("-p", "", "--chat"), "the prompt is empty"),
        ((), "no prompt"),
        (("-p", "a", "--tokens", "1"), "both give a prompt"),
        (("--tokens", "1", "--chat"), "--chat wraps text"),
        (("-f", "absent.txt"), "cannot read the prompt file"),
        (("--tokens", "1,2,3", "-c", "2"), "3 tokens and is longer than the context of 2"),
        (("-p", "a", "-n", "0"), "-n must be"),
        (("-p", "a", "--mtp", "9"), "--mtp"),
        (("-p", "a", "--mtp", "fast"), "--mtp"),
        (("-p", "a", "--room", "1000"), "floor"),
    ],
)
def test_bad_input_exits_2_with_the_cause(narrow, args, cause):
    assert cause in generate(narrow, *args, code=2).stderr


def test_warming_up_changes_nothing_and_the_stop_token_ends_the_tokens_but_not_the_text(narrow, device):
    engine = Engine(narrow, EngineConfig(ctx=16, depth=1), device)
    (free,) = decode(engine, TextJob([[9]], GREEDY, 3, ()), None, warm_up=False).texts
    stopped = decode(engine, TextJob([[9]], GREEDY, None, free.tokens[1:2]), None, warm_up=True)
    (result,) = stopped.document(tokenizer := Tokenizer(narrow.metadata))["results"]
    assert (result["tokens"], result["finish"]) == (free.tokens[:2], "stop")
    assert result["text"] == tokenizer.decode(free.tokens[:1])


def test_a_terminal_gets_control_characters_spelled_out(narrow, capsys, monkeypatch):
    tokenizer = Tokenizer(narrow.metadata)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    text = Generation([1], GREEDY, None, frozenset(), 99, [], [], tokenizer.encode("a\x1b[2J\tb\n"), "limit")
    Printer(tokenizer)([text], 1)
    assert capsys.readouterr().out == "a\\x1b[2J\tb\n\n"


def test_greedy_text_is_llama_cpps_or_parts_from_it_at_a_near_tie(device):
    """A near-tie is a margin within twice the most that the two sides' logits differed on the steps before."""
    llama = pytest.importorskip("llama_cpp").Llama(str(MODEL), n_ctx=256, n_threads=1, logits_all=True, verbose=False)
    model = open_model(MODEL)
    prompt = Tokenizer(model.metadata).encode("for i in range(len(self")
    with load(Request(model, device), EngineConfig(ctx=80)) as decoder:
        ours = plain_run(decoder, prompt, GREEDY, 64 if device.is_gpu else 10)
    llama.eval(prompt + ours.tokens)
    theirs = llama.scores[len(prompt) - 1 :][: len(ours.tokens)]
    gaps = np.abs(theirs - ours.logits.numpy()).max(1)
    assert gaps.max() < 0.1 * np.ptp(theirs, axis=1).min()
    for step, token in enumerate(ours.tokens):
        assert theirs[step].max() - theirs[step, token] <= 2 * gaps[:step].max(initial=0)
