"""Text, stops and counts on real llama.cpp, with models that say a fixed script."""

import pytest

from tests.support.executors import Executor, summary, token_ids
from tests.support.tiny_models import CHANNELS, CONTROL, EOS, TURN, Vocab, write_scripted_model

WORDS = [b"One", b" two", b" three.", b"\n\nFour"]


@pytest.fixture
def saying(tmp_path):
    def saying(script, context=None, **options):
        path = write_scripted_model(tmp_path / "scripted.gguf", script, **options)
        return Executor(path, context=context)

    return saying


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return Executor(write_scripted_model(tmp_path_factory.mktemp("m") / "words.gguf", WORDS))


@pytest.mark.parametrize("kind", ["bpe", "spm"])
def test_spaces_newlines_and_characters_split_over_tokens_come_out_exact(saying, kind):
    long_piece = b" " + b"-" * 90
    split = [bytes([byte]) for byte in "中😀".encode()]
    script = [b" Hi ,", b"\n\n", *split, long_piece, " 文 n't".encode()]
    reply = saying(script, vocab=Vocab(kind)).reply("Go")
    assert summary(reply) == (b"".join(script).decode(), "stop", "end_token", len(script) + 1)


def test_only_invalid_bytes_become_replacement_characters(saying):
    executor = saying([b"a", b"\xff", b"\xc3", b"\xa9", b"\xe4", b"\xb8"])
    assert executor.reply("Go").text == "a\ufffdé\ufffd"
    assert summary(executor.reply("Go", max_tokens=4)) == ("a\ufffdé", "length", "max_tokens", 4)


@pytest.mark.parametrize("request_", ["Go", {"prompt": "Go"}], ids=["chat", "completion"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("One two three.\n\nFour", "stop", "end_token", 5)),
        ({"stop": "e two th"}, ("On", "stop", "stop_string", 3)),
        ({"stop": "hre"}, ("One two t", "stop", "stop_string", 3)),
        ({"stop": "One"}, ("", "stop", "stop_string", 1)),
        ({"stop": "two", "max_tokens": 2}, ("One ", "stop", "stop_string", 2)),
        ({"stop": ["ee.", "th", "Four"]}, ("One two ", "stop", "stop_string", 3)),
        ({"stop": "two four", "max_tokens": 2}, ("One two", "length", "max_tokens", 2)),
        ({"stop": "Four!"}, ("One two three.\n\nFour", "stop", "end_token", 5)),
        ({"max_tokens": 5}, ("One two three.\n\nFour", "stop", "end_token", 5)),
        ({"max_tokens": 4}, ("One two three.\n\nFour", "length", "max_tokens", 4)),
    ],
    ids=[
        "end-token",
        "across-tokens",
        "inside-a-token",
        "at-the-start",
        "on-the-last-allowed-token",
        "earliest-of-several",
        "held-text-is-flushed-at-the-budget",
        "held-text-is-flushed-at-the-end",
        "end-token-as-the-last-allowed",
        "budget",
    ],
)
def test_stops_work_alike_on_both_endpoints(words, request_, fields, expected):
    assert summary(words.reply(request_, **fields)) == expected


@pytest.mark.parametrize("request_", ["Go", {"prompt": "Go"}], ids=["chat", "completion"])
@pytest.mark.parametrize("marker", ["<|endoftext|>", "<|im_start|>"])
def test_every_end_token_and_the_turn_marker_end_the_job(saying, marker, request_):
    reply = saying([b"Done", marker, b"user"]).reply(request_)
    assert summary(reply) == ("Done", "stop", "end_token", 2)


def test_a_turn_marker_of_any_name_is_found_even_where_llama_cpp_would_print_it(saying):
    template = "{% for m in messages %}⟦{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}⟦:"
    executor = saying([b"Done", "⟦", b"user"], template=template, vocab=Vocab(user_defined=("⟦",)))
    assert summary(executor.reply("Go")) == ("Done", "stop", "end_token", 2)


def test_a_turn_marker_that_has_no_token_ends_a_chat_too(saying):
    executor = saying([b"Done", b"<|im", b"_start|>", b"user"], vocab=Vocab(control=CONTROL[:2]))
    assert summary(executor.reply("Go")) == ("Done", "stop", "end_token", 3)


def test_a_template_with_channels_may_open_a_message_inside_its_reply(saying):
    channels = ("<|start|>", "<|end|>", "<|message|>", "<|return|>", "<|call|>", "<|channel|>")
    script = [
        b"Hmm.",
        "<|end|>",
        "<|start|>",
        "<|channel|>",
        b" So:",
        "<|message|>",
        b" 42",
        "<|return|>",
        b"no",
    ]
    executor = saying(script, template=CHANNELS, vocab=Vocab(control=CONTROL + channels))
    assert summary(executor.reply("Go")) == ("Hmm. So: 42", "stop", "end_token", 8)


def test_ignore_eos_runs_to_the_budget_and_picks_no_end_token(words):
    reply = words.reply("Go", ignore_eos=True, max_tokens=20, logit_bias={EOS: 100, TURN: 100})
    assert summary(reply)[1:] == ("length", "max_tokens", 20)
    assert not {EOS, TURN} & set(token_ids(reply))


def test_logit_bias_steers_the_reply(words):
    assert words.reply("Go", max_tokens=3, logit_bias={Vocab().id(b"z"): 100}).text == "zzz"


@pytest.mark.parametrize("max_tokens", [None, 64_000, 1_000_000])
def test_a_job_that_reaches_its_context_keeps_its_text(saying, max_tokens):
    reply = saying(WORDS, context=5).reply({"prompt": "Go"}, max_tokens=max_tokens)
    assert summary(reply) == ("One two three.", "length", "context", 3)
