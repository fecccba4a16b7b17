"""Small servers on loopback: proxies that add a fault, and stand-ins for APIs whose real servers cannot run here."""

import functools
import json
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
from server_processes import LOOPBACK

from tapgate.gates.oracle.forward import forward
from tapgate.model.text.tokenizer import Tokenizer

NOT_FOUND = 404, {"error": "not found"}


@dataclass
class Served:
    url: str = ""
    seen: list = field(default_factory=list)  # (path, headers, body) of each request


@contextmanager
def answering(answer):
    """`answer(path, body)` gives JSON, or (status, JSON or bytes[, headers]), or a function that writes the reply."""
    served = Served()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            served.seen.append((self.path, self.headers, body))
            try:
                reply = answer(self.path, body)
            except httpx2.HTTPStatusError as error:
                reply = error.response.status_code, error.response.content
            if callable(reply):
                reply(self.wfile)
            else:
                self.reply(*(reply if isinstance(reply, tuple) else (200, reply)))

        do_GET = do_POST

        def reply(self, status, content, headers=None):
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.handle_error = lambda *arguments: None  # a client that gives up breaks the pipe
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        served.url = f"http://{LOOPBACK}:{server.server_port}"
        try:
            yield served
        finally:
            server.shutdown()


class Engine:
    """A right server in llama-server's API, made of two real ones. It remembers its answers.

    Some builds give drafted tokens no logprobs, so those come from the server with the draft off.
    """

    def __init__(self, drafting_url, plain_url):
        self.drafting_url, self.plain_url = drafting_url, plain_url
        self._client = httpx2.Client(trust_env=False, verify=False, timeout=None, headers={"Connection": "close"})
        self._remembered = functools.cache(self._send)

    def _send(self, url, body):
        return (
            (self._client.get(url) if body == "null" else self._client.post(url, content=body)).raise_for_status().text
        )

    def ask(self, url, body):
        return json.loads(self._remembered(url, json.dumps(body)))

    def plain(self, body):
        return self.ask(f"{self.plain_url}/completion", body)

    def __call__(self, path, body):
        if path != "/completion":
            return self.ask(self.plain_url + path, body)
        answer = self.ask(self.drafting_url + path, body)
        if body.get("n_probs") and (plain := self.plain(body))["tokens"] == answer["tokens"]:
            answer["completion_probabilities"] = plain["completion_probabilities"]
        return answer


def proxy(engine, complete):
    """Completions go through `complete(body)`, which returns None to leave one to the engine."""
    return answering(lambda path, body: (path == "/completion" and complete(body)) or engine(path, body))


class StandIn:
    """Another API in front of an `Engine`, written from that API's documented fields."""

    def __init__(self, engine, model):
        self.engine, self.model, self.tokenizer = engine, model, Tokenizer(model.metadata)

    def generate(self, prompt, length, settings, top=0):
        """The tokens, the (token, logprob) pairs at each, and llama-server's timings."""
        names = ("temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty", "seed")
        body = {"prompt": prompt, "n_predict": length, "return_tokens": True, "cache_prompt": False, "n_probs": top}
        answer = self.engine("/completion", body | {name: settings[name] for name in names if name in settings})
        entries = answer.get("completion_probabilities", ())
        rows = [[(each["id"], each["logprob"]) for each in entry["top_logprobs"]] for entry in entries]
        return answer["tokens"], rows if len(rows) == len(answer["tokens"]) else [], answer["timings"]

    def prompt_rows(self, prompt, top):
        """llama-server has no prompt logprobs, so these are the oracle's."""
        values, tokens = forward(self.model, prompt)["result_output"][:-1].log_softmax(-1).topk(top)
        return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]

    @staticmethod
    def draft_counts(tokens, timings):
        accepted = timings.get("draft_n_accepted", 0)
        return timings.get("draft_n", 0), accepted, len(tokens) - 1 - accepted

    def __call__(self, path, body):
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": "served", "owned_by": self.owner, "max_model_len": 768}]}
        if path == "/tokenize" and self.owner != "library":
            return {"tokens": self.tokenizer.encode(body["prompt"])}
        return self.complete(body) if path == self.route else NOT_FOUND


class Vllm(StandIn):
    owner, route = "vllm", "/v1/completions"

    def __init__(self, engine, model, per_request=True, other_traffic=0):
        super().__init__(engine, model)
        self.per_request, self.other_traffic, self.counters = per_request, other_traffic, Counter(generation_tokens=7)

    def __call__(self, path, body):
        if path != "/metrics":
            return super().__call__(path, body)
        lines = (f'vllm:{name}_total{{engine="0",model_name="served"}} {n:.1f}\n' for name, n in self.counters.items())
        return 200, "".join(["# TYPE vllm:generation_tokens counter\n", *lines]).encode()

    def complete(self, body):
        assert body["model"] == "served" and body["return_token_ids"] and body["return_tokens_as_token_ids"]
        tokens, rows, timings = self.generate(body["prompt"], body["max_tokens"], body, body.get("logprobs", 0))
        choice = {"text": self.tokenizer.decode(tokens), "token_ids": tokens, "logprobs": None}
        if rows:
            choice["logprobs"] = {
                "tokens": [f"token_id:{token}" for token in tokens],
                "top_logprobs": [{f"token_id:{token}": logprob for token, logprob in row} for row in rows],
            }
        if top := body.get("prompt_logprobs"):
            rows = self.prompt_rows(body["prompt"], top)
            choice["prompt_logprobs"] = [None, *({token: {"logprob": value} for token, value in row} for row in rows)]
        proposed, accepted, passes = self.draft_counts(tokens, timings)
        self.counters.update(
            generation_tokens=len(tokens) + self.other_traffic,
            spec_decode_num_drafts=passes,
            spec_decode_num_draft_tokens=proposed,
            spec_decode_num_accepted_tokens=accepted,
        )
        counts = {"num_draft_tokens": proposed, "num_accepted_draft_tokens": accepted, "acceptance_histogram": [passes]}
        return {
            "choices": [choice],
            "usage": {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(tokens)},
            "metrics": {"speculative_decoding": counts} if self.per_request else None,
        }


class Sglang(StandIn):
    owner, route = "sglang", "/generate"

    def complete(self, body):
        def triples(rows):
            return [[(logprob, token, None) for token, logprob in row] for row in rows]

        settings, top = body["sampling_params"], body.get("top_logprobs_num", 0)
        assert settings.get("top_k") != 0
        settings = settings | ({"seed": settings["sampling_seed"]} if "sampling_seed" in settings else {})
        tokens, rows, timings = self.generate(body["input_ids"], settings["max_new_tokens"], settings, top)
        keys = ("spec_num_proposed_drafts", "spec_num_correct_drafts", "spec_verify_ct")
        info = dict(zip(keys, self.draft_counts(tokens, timings), strict=True)) | {"cached_tokens": 0}
        if body.get("return_logprob"):
            info |= {"output_token_logprobs": [(0.0, token, None) for token in tokens]}
            info |= {"output_top_logprobs": triples(rows)}
        if body.get("logprob_start_len") == 0:
            info["input_top_logprobs"] = [None, *triples(self.prompt_rows(body["input_ids"], top))]
        return {"text": self.tokenizer.decode(tokens), "output_ids": tokens, "meta_info": info}


class TextOnly(StandIn):
    """OpenAI's own fields and no more: prompts and tokens are text. With `logprobs` off it ignores that field."""

    owner, route = "library", "/v1/completions"

    def __init__(self, engine, model, logprobs=True):
        super().__init__(engine, model)
        self.logprobs = logprobs

    def complete(self, body):
        if not isinstance(body["prompt"], str):
            return 400, {"error": "prompt must be a string"}
        prompt, spell = self.tokenizer.encode(body["prompt"]), self.tokenizer.decode
        tokens, rows, _ = self.generate(prompt, body["max_tokens"], body, body["logprobs"])
        choice = {"text": spell(tokens)}
        if self.logprobs:
            tops = [{spell([token]): logprob for token, logprob in row} for row in rows]
            choice["logprobs"] = {"tokens": [spell([token]) for token in tokens], "top_logprobs": tops}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}}
