"""The server to be gated, as the user describes it."""

from dataclasses import dataclass, field

APIS = ("llama.cpp", "vllm", "sglang", "openai")
KEY_VARIABLE = "TAPGATE_API_KEY"


@dataclass(frozen=True)
class ServerTarget:
    """`None` leaves a choice to the gate, which goes by the kind of server that it finds."""

    url: str
    plain_url: str | None = None  # the same engine and model with the draft off
    api: str | None = None
    served_model: str | None = None
    precision: str | None = None
    state_precision: str | None = None
    kv_precision: str | None = None
    conventions: tuple[str, ...] = ()  # each is NAME=VALUE
    prefill_chunk: int = 512
    rounds: int = 1
    request_timeout: float = 120
    key: str | None = field(default=None, repr=False)
