"""Real servers that are right. TAPGATE_SERVER_SEEDS=50 counts false alarms, and -rP shows how near each seed came."""

import os

import pytest
from server_models import dense_checkpoint
from server_processes import is_b9222, llama_server, llama_servers, mlx_server
from server_verdicts import DRAFT_ON, FOR_ANY_SERVER, failed, passed, run_gate

from tapgate.gates.server.apis import connect
from tapgate.gates.server.clauses import consistency, draft_on, draft_right
from tapgate.gates.server.prompts import Prompts
from tapgate.gates.server.queries import Query
from tapgate.gates.server.target import ServerTarget
from tapgate.model.file import open_model
from tapgate.refsets.defaults import MODEL

each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("TAPGATE_SERVER_SEEDS", "1"))))


@pytest.fixture(params=llama_servers())
def llama(request):
    """The URL, and the number of slots. Each seed has a new server, so that one crash does not fail the rest."""
    program = llama_servers()[request.param]
    slots = 1 if is_b9222(program) else 4
    with llama_server(program, MODEL, slots=slots) as url:
        yield url, slots


@pytest.fixture(scope="module")
def mlx(tmp_path_factory):
    """The URL, and the model."""
    pytest.importorskip("mlx_lm")
    model = dense_checkpoint(tmp_path_factory.mktemp("mlx"))
    with mlx_server(model.path) as url:
        yield url, model


def assert_no_alarm(result, must_run):
    figures = result.data["rows"] | {key: result.data[key] for key in ("drafts", "sampling") if key in result.data}
    shares = (f"{name.split('_')[0]} {own['share_of_band']:.2f}" for name, own in figures.items() if own)
    print("shares of a band:", *shares)
    print("error in 1 / temperature:", result.data.get("sampling", {}).get("temperature_tilt"))
    assert not failed(result)
    assert not [clause for clause in result.clauses if clause.name in must_run - passed(result)]


@each_seed
def test_llama_server(llama, seed):
    url, slots = llama
    drafting = DRAFT_ON | {draft_on.DEPTH, draft_right.ACCEPTED, consistency.REJECTED}
    concurrent = {consistency.CONCURRENT} if slots > 1 else set()
    assert_no_alarm(run_gate(url, open_model(MODEL), 2, seed), FOR_ANY_SERVER | drafting | concurrent)


@each_seed
def test_mlx_lm(mlx, seed):
    assert_no_alarm(run_gate(*mlx, seed=seed), FOR_ANY_SERVER | {consistency.CONCURRENT, consistency.CHUNKED})


def test_mlx_lm_survives_a_prompt_that_is_wholly_in_its_cache(mlx):
    url, model = mlx
    api = connect(url, ServerTarget(url), model, (100,))
    prompts = Prompts(model, 0)
    texts = (api.complete(Query(prompts.take(6), 1)).text for _ in range(20))
    cached = next(text for text in texts if tuple(api.tokenizer.encode(api.tokenizer.decode(text))) == text)
    assert api.complete(Query(cached, 1)).tokens
