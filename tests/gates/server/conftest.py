import pytest
from server_models import small_model
from server_processes import llama_server, llama_servers
from server_proxies import Engine


@pytest.fixture(scope="package")
def program():
    """The first llama-server that there is."""
    return next(iter(llama_servers().values()), None) or pytest.skip("TAPGATE_LLAMA_BUILDS has no llama-server")


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("server") / "small.gguf")


@pytest.fixture(scope="package")
def engine(program, model):
    with llama_server(program, model.path) as drafting, llama_server(program, model.path, depth=0, slots=4) as plain:
        yield Engine(drafting, plain)
