"""The tokenizer gives the file's ids."""

import itertools

from tapgate.gates.server.apis.base import Api
from tapgate.gates.server.queries import Query
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.errors import BadInput

TOKENIZER = "tokenizer_gives_the_files_ids"

LOOK_AT = "its vocabulary, its pre-tokenizer and whether it adds a BOS"
# All are in NFC, which Hugging Face's tokenizer applies and llama.cpp's does not.
TEXTS = {
    "English": "The keeper's log, which they'd READ, isn't 1024 or 3.14159 pages long.",
    "code": 'def read(self, size=-1):\n    if not self.closed:\n\t\treturn {"a": [1, 2]}\r\n\r\n',
    "spaces": "  two leading,   three between \n\n\n and trailing  ",
    "combining marks": "नमस्ते दुनिया สวัสดีครับ வணக்கம்",
    "other scripts": "naïve café, Привет, 你好世界, こんにちは, 안녕 🦙🧪",
    "special tokens": "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n",
}


def tokenizer_gives_the_files_ids(api: Api) -> Clause:
    """A server with no route for tokenizing still says how many tokens a prompt has."""
    try:
        expected = {subject: api.tokenizer.encode(text) for subject, text in TEXTS.items()}
    except BadInput:
        return Clause.not_run(TOKENIZER, "tapgate cannot run this file's tokenizer")
    count = sum(map(len, expected.values()))
    for subject, text in TEXTS.items():
        given = api.tokenize(text)
        if given is None:
            return _counts_agree(api, expected, count)
        if given != expected[subject]:
            at = next(at for at, (a, b) in enumerate(itertools.zip_longest(given, expected[subject])) if a != b)
            message = (
                f"tokenizing {subject}: from token {at} the server gives {given[at : at + 4]} "
                f"and the file {expected[subject][at : at + 4]}; look at {LOOK_AT}"
            )
            return Clause.judged(TOKENIZER, count, f"ids of {subject}", Failure(message))
    return Clause.judged(TOKENIZER, count, f"{count} ids of {len(TEXTS)} texts")


def _counts_agree(api: Api, expected: dict[str, list[int]], count: int) -> Clause:
    detail = f"{count} tokens of {len(TEXTS)} texts, by their counts only: the server has no /tokenize"
    for subject, tokens in expected.items():
        counted = api.complete(Query(tuple(tokens), 1, logprobs=False, as_text=True)).prompt_count
        if counted is None:
            return Clause.not_run(TOKENIZER, "the server has no /tokenize, and does not count a prompt's tokens")
        if counted != len(tokens):
            message = f"the server makes {counted} tokens of {subject} and the file {len(tokens)}; look at {LOOK_AT}"
            return Clause.judged(TOKENIZER, count, detail, Failure(message))
    return Clause.judged(TOKENIZER, count, detail)
