"""Servers that are down, loading, slow or something else, and what must never leave the gate."""

import socket
import threading

import pytest
from server_processes import LOOPBACK
from server_proxies import NOT_FOUND, answering
from server_verdicts import run_gate

from tapgate.gates.server import connection
from tapgate.gates.server.connection import Connection
from tapgate.model.errors import Absent, BadInput, Busy

KEY = 'sk-a/b"c'
PROPS = {"default_generation_settings": {"n_ctx": 4096}}


def test_server_that_is_down(model):
    with socket.socket() as held:
        held.bind((LOOPBACK, 0))
        with pytest.raises(Absent, match="Is the server running"):
            run_gate(f"http://{LOOPBACK}:{held.getsockname()[1]}", model)


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ((503, {"error": {"message": "Loading model"}}), Busy, "loading or busy"),
        ((401, b""), BadInput, "put its API key in TAPGATE_API_KEY"),
        ((200, b"<html>It works!\x1b[31m"), BadInput, r"found neither .*It works!\\x1b"),
        ((200, b"[" * 100_000), BadInput, "no JSON object"),
        ({"choices": "none"}, BadInput, "did not give a completion"),
        (NOT_FOUND, BadInput, "found neither .* answered 404"),
        (lambda file: file.write(b"SSH-2.0-OpenSSH\r\n\r\n"), Absent, "no complete HTTP answer"),
        ({"default_generation_settings": {"n_ctx": 64}}, BadInput, "64 positions .* larger -c"),
        (PROPS, BadInput, "as llama-server does: \"no field 'tokens'\""),
    ],
)
def test_server_that_answers_with_something_else(model, reply, error, message):
    with answering(lambda path, body: reply) as served, pytest.raises(error, match=message):
        run_gate(served.url, model)
    assert len(served.seen) <= 6


def test_server_that_trickles_is_given_up_on():
    done = threading.Event()

    def trickle(file):
        file.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not done.wait(0.01):
            file.write(b" ")

    with answering(lambda path, body: trickle) as served:
        with pytest.raises(Busy, match="--request-timeout"):
            Connection(served.url, None, 0.3).json("/props")
        done.set()


def test_endless_answer_is_cut_off(monkeypatch):
    monkeypatch.setattr(connection, "LARGEST_ANSWER", 1 << 20)
    with answering(lambda path, body: (200, b" " * (2 << 20))) as served, pytest.raises(BadInput, match="than 1 MiB"):
        Connection(served.url, None, 60).json("/props")


def test_neither_a_redirect_nor_a_proxy_variable_leads_elsewhere(model, monkeypatch):
    with answering(lambda path, body: PROPS) as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere.url)
        monkeypatch.setenv("no_proxy", "")
        redirect = 307, b"", {"Location": f"{elsewhere.url}/props"}
        with answering(lambda path, body: redirect) as served, pytest.raises(BadInput, match="follows no redirect"):
            run_gate(served.url, model, key=KEY)
    assert len(served.seen) == 1 and not elsewhere.seen


@pytest.mark.parametrize("reply", [(400, {"error": f"bad {KEY}"}), (500, b"x" * 195 + KEY.encode())])
def test_key_is_sent_and_never_repeated(reply):
    with answering(lambda path, body: reply) as served, pytest.raises(BadInput, match=r"\[key\]") as raised:
        Connection(f"{served.url}/under/v1/", KEY, 60).json("/props")
    ((path, headers, _),) = served.seen
    assert (path, headers["Authorization"]) == ("/under/props", f"Bearer {KEY}")
    assert "sk-" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("127.0.0.1:8080/secret", None),
        ("ftp://127.0.0.1/secret", None),
        ("http://127.0.0.1:99999/secret", None),
        ("http://user:secret@127.0.0.1", None),
        ("http://127.0.0.1/?key=secret", None),
        ("http://127.0.0.1", "secret\nX-Other: 1"),
    ],
)
def test_bad_url_or_key_is_refused_before_any_request_and_not_repeated(url, key):
    with pytest.raises(BadInput) as raised:
        Connection(url, key, 60)
    assert "secret" not in str(raised.value)
