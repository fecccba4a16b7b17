"""Requests to one URL, each limited in time and size."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

import httpx2

from tapgate.gates.server.target import KEY_VARIABLE
from tapgate.model.errors import Absent, BadInput, Busy

LARGEST_ANSWER = 16 << 20  # bytes
QUOTED = 200  # characters of a server's text in a message


class WrongAnswer(BadInput):
    """The server answered with something else than was asked for. It might take another request."""


class Refused(WrongAnswer):
    """The server says that the request is at fault."""


def _base_url(text: str) -> httpx2.URL:
    """The server's root. A URL that is refused is not repeated, because it may hold a secret."""
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 1 << 16:
        raise BadInput("the server's URL must be like http://127.0.0.1:8080")
    if url.userinfo or url.query or url.fragment:
        raise BadInput(f"the server's URL may hold no password and no query: put its API key in {KEY_VARIABLE}")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"))


class Connection:
    """Follows no redirect and uses no proxy, so nothing is sent to any other address. Threads can share it."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        if key and not (key.isascii() and key.isprintable()):
            raise BadInput(f"{KEY_VARIABLE} holds a character that cannot be sent in a header")
        self.url = str(_base_url(url))
        self.sent: list[str] = []  # the path of every request
        self._key, self._timeout = key, timeout
        self._headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._tls = httpx2.create_ssl_context() if self.url.startswith("https") else False

    def json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The object that a POST of `body` gives, or a GET if there is none."""
        text = self.text(path, body)
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            answer = None
        if not isinstance(answer, dict):
            raise WrongAnswer(f"{self.url}{path} answered with no JSON object: {self.quote(text)}")
        return answer

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        where = self.url + path
        self.sent.append(path)
        try:
            response, text = asyncio.run(self._exchange(where, body))
        except TimeoutError:
            raise Busy(f"{where} did not answer within {self._timeout:g} s: raise --request-timeout") from None
        except httpx2.ConnectError as error:
            raise Absent(f"cannot reach {self.url}: {self.quote(error)}. Is the server running?") from None
        except httpx2.HTTPError as error:
            raise Absent(f"{where} gave no complete HTTP answer: {self.quote(error)}. See the server's log") from None
        self._check_status(where, response, text)
        return text

    def quote(self, said: object) -> str:
        """What the server said, fit for a message: short, on one line, and without the key."""
        text = str(said)
        if self._key:
            escaped = json.dumps(self._key)[1:-1]
            for form in (escaped.replace("/", "\\/"), escaped, repr(self._key)[1:-1], self._key):
                text = text.replace(form, "[key]")
        return repr(text[:QUOTED])

    async def _exchange(self, url: str, body: dict[str, Any] | None) -> tuple[httpx2.Response, str]:
        """httpx's own time limit is for each read, which a server that trickles would never reach."""
        client = httpx2.AsyncClient(headers=self._headers, timeout=None, verify=self._tls, trust_env=False)
        content = bytearray()
        async with (
            asyncio.timeout(self._timeout),
            client,
            client.stream("GET" if body is None else "POST", url, json=body) as response,
        ):
            async for part in response.aiter_raw():
                content += part
                if len(content) > LARGEST_ANSWER:
                    raise BadInput(f"{url} answered with more than {LARGEST_ANSWER >> 20} MiB")
        return response, content.decode(errors="replace")

    def _check_status(self, where: str, response: httpx2.Response, text: str) -> None:
        status = response.status_code
        if response.is_redirect:
            place = self.quote(response.headers.get("location"))
            raise BadInput(f"{where} redirects to {place}, and the gate follows no redirect: give the server's own URL")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            cause = f"it refuses the key in {KEY_VARIABLE}" if self._key else f"put its API key in {KEY_VARIABLE}"
            raise BadInput(f"{where} answered {status}: {cause}")
        if status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
            raise Busy(f"{where} answered {status}, so it is loading or busy: {self.quote(text)}. Try again later")
        if status != HTTPStatus.OK:
            kind = Refused if response.is_client_error else WrongAnswer
            raise kind(f"{where} answered {status}: {self.quote(text)}")
