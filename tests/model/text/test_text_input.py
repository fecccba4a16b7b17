import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.text import chat
from tapgate.model.text.tokenizer import TextStream, Tokenizer
from tapgate.refsets.defaults import MODEL
from tapgate.tools.cli.prompt import read_prompt, read_prompts

EMBEDDED = open_model(MODEL)
TOKENIZER = Tokenizer(EMBEDDED.metadata)
PIECES = [
    "é", "e\u0301", "Straße", "漢字かな", "한글", "ก้ำ", "😀", "👩\u200d💻", "\r\n", "\n\n", "\r", "\t", " ", "    ",
    "\u00a0", "\u3000", "'s", "'LL", "self",
    "def ", "123", "½", "(", "):", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|im_",
]  # fmt: skip
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=10).map("".join)


@pytest.fixture(scope="module")
def llama():
    return pytest.importorskip("llama_cpp").Llama(str(MODEL), vocab_only=True, verbose=False)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(texts)
def test_ids_are_llama_cpps(llama, text):
    assert TOKENIZER.encode(text) == llama.tokenize(text.encode(), add_bos=False, special=True)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(texts)
def test_text_streamed_a_token_at_a_time_is_whole(text):
    stream = TextStream(TOKENIZER)
    assert "".join(stream.push([token]) for token in TOKENIZER.encode(text)) == text


def test_a_character_cut_off_at_the_end_is_marked():
    stream = TextStream(TOKENIZER)
    assert stream.push(TOKENIZER.encode("😀")[:2]) == ""
    assert stream.push([], last=True) == "\ufffd"


def test_both_ends_of_text_stop_it():
    assert TOKENIZER.decode(TOKENIZER.stop_tokens) == "<|endoftext|><|im_end|>"


def test_text_is_refused_when_it_cannot_be_tokenised_faithfully():
    header = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen35", "tokenizer.ggml.tokens": ["a"]}
    with pytest.raises(BadInput, match="cannot spell"):
        Tokenizer(header).encode("ab")
    with pytest.raises(BadInput, match="pre-tokenizer 'llama3'"):
        Tokenizer(header | {"tokenizer.ggml.pre": "llama3"}).encode("a")
    with pytest.raises(BadInput, match="not valid UTF-8"):
        TOKENIZER.encode("caf\udce9")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "prompt.txt").write_bytes(f"café\r\n漢\n字{ending}".encode(encoding))
    assert read_prompt(EMBEDDED, (), [str(path)], ()) == TOKENIZER.encode("café\r\n漢\n字")


@pytest.mark.parametrize(
    ("data", "cause"),
    [("ok\ncafé!".encode("cp1252"), "0xe9 on line 2"), ("hi".encode("utf-16-le"), "NUL"), (b"\xef\xbb\xbf", "empty")],
)
def test_a_prompt_file_that_would_be_misread_is_refused(tmp_path, data, cause):
    (path := tmp_path / "prompt.txt").write_bytes(data)
    with pytest.raises(BadInput, match=cause):
        read_prompt(EMBEDDED, (), [str(path)], ())


def test_token_lists_as_people_paste_them():
    assert read_prompts(EMBEDDED, (), (), ["1,2,3", "[1, 2, 3]", " 1 2\n3,"]) == [[1, 2, 3]] * 3


def render(template, message="hi"):
    return chat.apply_template({"tokenizer.chat_template": template}, TOKENIZER, message)


def test_the_message_is_data_to_the_template():
    template = "{% for m in messages %}\n{{ m.role }}:{{ m.content }}{{ eos_token }}{{ '<é>' | tojson }}{% endfor %}"
    assert render(template, "{{ 7 * 7 }} 漢") == 'user:{{ 7 * 7 }} 漢<|endoftext|>"<é>"'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{{ raise_exception('no user query') }}", "no user query"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 'a' * 10**10 }}", "MemoryError"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, cause):
    with pytest.raises(BadInput, match=cause):
        render(template)


def test_an_endless_template_is_stopped(monkeypatch):
    monkeypatch.setattr(chat, "SECONDS", 0.3)
    with pytest.raises(BadInput, match="did not finish"):
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
