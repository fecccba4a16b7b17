"""The APIs that the gate speaks, and finding out which one a server has."""

from typing import Any

from tapgate.gates.server.apis.base import Api
from tapgate.gates.server.apis.llama_cpp import LlamaServer
from tapgate.gates.server.apis.openai import MlxLm, NoLogprobs, OpenAi, TextPrompts
from tapgate.gates.server.apis.sglang import Sglang
from tapgate.gates.server.apis.vllm import Vllm
from tapgate.gates.server.connection import Connection, WrongAnswer
from tapgate.gates.server.queries import Query, Tokens
from tapgate.gates.server.target import ServerTarget
from tapgate.model.file import ModelFile

_BY_OWNER: dict[str, type[Api]] = {"vllm": Vllm, "sglang": Sglang}


def connect(url: str, target: ServerTarget, model: ModelFile, prompt: Tokens) -> Api:
    """The API at `url`. Where a server does not say what it takes, `prompt` is sent to find out."""
    connection = Connection(url, target.key, target.request_timeout)
    if target.api in (None, "llama.cpp"):
        props = _optional(connection, "/props")
        if target.api or "default_generation_settings" in props:
            llama = LlamaServer(connection, model, target.served_model)
            llama.read_props(props)
            return llama
    listed = _listed_models(connection)
    entry = next((entry for entry in listed if target.served_model in (None, entry["id"])), {})
    kind = _BY_OWNER.get(target.api or str(entry.get("owned_by")))
    if kind:
        api = kind(connection, model, target.served_model or entry.get("id"))
        api.context = entry["max_model_len"] if isinstance(entry.get("max_model_len"), int) else None
        return api
    name = target.served_model or (entry["id"] if len(listed) == 1 else None)
    forms = [
        OpenAi(connection, model, name),
        TextPrompts(connection, model, name),
        MlxLm(connection, model, target.served_model),  # it would load whatever model it is asked for
        NoLogprobs(connection, model, name),
    ]
    return _first_that_works(forms, prompt)


def _optional(connection: Connection, path: str) -> dict[str, Any]:
    try:
        return connection.json(path)
    except WrongAnswer:
        return {}


def _listed_models(connection: Connection) -> list[dict[str, Any]]:
    listed = _optional(connection, "/v1/models").get("data")
    if not isinstance(listed, list):
        return []
    return [entry for entry in listed if isinstance(entry, dict) and isinstance(entry.get("id"), str)]


def _first_that_works(forms: list[OpenAi], prompt: Tokens) -> Api:
    refusals = []
    for form in forms:
        try:
            form.complete(Query(prompt, 1))
        except WrongAnswer as refusal:
            refusals.append(refusal)
        else:
            return form
    raise WrongAnswer(f"found neither llama-server's API nor the OpenAI completions API: {refusals[-1]}")
