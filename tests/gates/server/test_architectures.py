"""The other architectures, on every llama-server that loads them."""

import pytest
from server_models import SMALL
from server_processes import is_b9222, llama_server, llama_servers
from server_verdicts import FOR_ANY_SERVER, failed, passed, run_gate

from tapgate.gates.server.clauses import consistency, draft_right
from tapgate.gates.server.clauses.model import LOGPROBS
from tapgate.tools.fixture import tiny_model

SIZES = SMALL | {"width": 128, "key_heads": 2, "value_heads": 4}
# The flags that give a server a fault, and the known fault that the gate must name.
FAULTS = {
    "qwen3next": (["--rope-freq-base", 10_000], "RoPE base 10,000, not the file's 10,000,000"),
    "qwen4exp": (["--override-kv", "qwen4exp.attention.indexer.top_k=int:512"], "attention stays dense"),
}


def cases():
    """The build, the architecture and the draft's depth. b9222 has no qwen4exp, and no draft for qwen3next."""
    for build, program in llama_servers().items():
        own = [("qwen3next", 0)] if is_b9222(program) else [("qwen3next", 2), ("qwen4exp", 2)]
        yield from ((build, *case) for case in own)


@pytest.mark.parametrize(("build", "architecture", "depth"), list(cases()))
def test_right_server_passes_and_a_fault_is_named(tmp_path, build, architecture, depth):
    model = tiny_model(tmp_path / "model.gguf", "F32", architecture=architecture, has_draft=bool(depth), **SIZES)

    def gate(*flags):
        with llama_server(llama_servers()[build], model.path, *flags, depth=depth, slots=4) as url:
            return run_gate(url, model, depth)

    right = gate()
    assert not failed(right)
    assert FOR_ANY_SERVER | {consistency.CONCURRENT, consistency.CHUNKED} <= passed(right)
    assert (draft_right.ACCEPTED in passed(right)) == bool(depth)
    flags, fault = FAULTS[architecture]
    wrong = gate(*flags)
    assert set(failed(wrong)) == {LOGPROBS}
    assert wrong.first_failure.matches[0] == fault
