"""A file's chat template, applied to one user message."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tapgate.model.errors import BadInput
from tapgate.model.text.tokenizer import Tokenizer

SECONDS = 10


def apply_template(metadata: Mapping[str, Any], tokenizer: Tokenizer, message: str) -> str:
    """The text that asks the assistant to answer `message`. The template is code from the file, so it runs apart."""
    template = metadata.get("tokenizer.chat_template")
    if not isinstance(template, str) or not template:
        raise BadInput("--chat needs a chat template, and this file has no tokenizer.chat_template")
    variables: dict[str, Any] = {"messages": [{"role": "user", "content": message}], "add_generation_prompt": True}
    for role in ("bos", "eos"):
        token = tokenizer.special(role)
        variables[f"{role}_token"] = "" if token is None else tokenizer.decode([token])
    command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
    try:
        done = subprocess.run(
            command, input=json.dumps([template, variables]), capture_output=True, text=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        raise BadInput(f"the file's chat template did not finish in {SECONDS} s") from None
    reply = json.loads(done.stdout) if done.returncode == 0 else {"error": f"its process ended with {done.returncode}"}
    if "error" in reply:
        raise BadInput(f"the file's chat template failed: {reply['error']}")
    return str(reply["text"])
