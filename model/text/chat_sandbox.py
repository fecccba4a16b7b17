"""Renders one chat template, as a process of its own: JSON in on stdin, JSON out on stdout.

Jinja's sandbox keeps a template away from Python's objects. The process boundary bounds its time and memory.
"""

import json
import resource
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY = 1 << 30
MOST_ADDED = 1 << 20  # characters, beyond the request's own size


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it leaves HTML's characters alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def main() -> None:
    request = sys.stdin.read()
    with suppress(ValueError, OSError):  # the limit is already lower, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    template, variables = json.loads(request)
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    try:
        text = sandbox.from_string(template).render(variables)
        if len(text) > len(request) + MOST_ADDED:
            _refuse(f"it gave {len(text):,} characters")
        reply = {"text": text}
    except Exception as error:  # a template can raise anything
        reply = {"error": f"{type(error).__name__}: {error}"[:300]}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
