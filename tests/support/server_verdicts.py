"""Running the server gate in a test, and reading its result."""

from server_processes import CHUNK

from tapgate.gates.request import Request
from tapgate.gates.server import gate
from tapgate.gates.server.clauses import consistency, draft_on, sampling, tokenizer
from tapgate.gates.server.clauses.model import LOGPROBS, MARGINS
from tapgate.gates.server.target import ServerTarget
from tapgate.model.device import Device

DRAFT_ON = {draft_on.UNNAMED, draft_on.FOR_GREEDY, draft_on.FOR_MODEL_CARD}
FOR_ANY_SERVER = {LOGPROBS, MARGINS, consistency.CACHED, consistency.REUSED, sampling.SAMPLING, tokenizer.TOKENIZER}


def run_gate(url, model, depth=None, seed=0, **target):
    target = {"prefill_chunk": CHUNK} | target
    return gate.run(Request(model, Device("cpu", "CPU"), depth=depth, seed=seed, server=ServerTarget(url, **target)))


def failed(result):
    return {clause.name: clause.failure for clause in result.clauses if clause.verdict == "fail"}


def verdicts(result):
    return {clause.name: clause.verdict for clause in result.clauses}


def passed(result):
    return {clause.name for clause in result.clauses if clause.verdict == "pass"}
