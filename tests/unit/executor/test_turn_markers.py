import pytest

from batchmill_worker.executor.prompt.markers import find_turn_markers
from batchmill_worker.executor.prompt.template import ChatTemplate
from tests.support.tiny_models import CHANNELS, CHATML


def template(turn, opening=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + opening + "{% endif %}"


def markers(source, specials=(), ends=()):
    return find_turn_markers(ChatTemplate(source, "", ""), [*specials, *ends], ends)


@pytest.mark.parametrize(
    ("source", "specials", "ends", "expected"),
    [
        (CHATML, ["<|im_start|>", "\n"], ["<|im_end|>"], {"<|im_start|>"}),
        (CHATML, [], [], {"<|im_start|>", "<|im_end|>"}),
        (template("§{{ m.role }} {{ m.content }}¶", "§assistant "), ["§"], ["¶"], {"§"}),
        (
            template("<{{ m.role }}>{{ m.content }}", "<assistant>"),
            ["<user>", "<assistant>"],
            [],
            {"<user>", "<assistant>"},
        ),
        (template("{{ m.role | title }}: {{ m.content }}\n\n", "Assistant:"), [], [], {"\nUser:"}),
        ("{{ messages[-1].content }}", [], [], set()),
    ],
    ids=["chatml", "chatml-in-plain-tokens", "any-name", "role-tokens", "plain-words", "no-turns"],
)
def test_the_opening_marker_is_read_from_the_template(source, specials, ends, expected):
    assert markers(source, specials, ends).ending == expected


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("<plan>", "</plan>")], ids=str)
def test_a_later_tag_in_the_reply_header_is_no_turn_marker(tags):
    header = "{% if m.role == 'assistant' %}" + "".join(tags) + "{% endif %}"
    source = template(
        "<t>{{ m.role }}" + header + "{{ m.content }}</s>", "<t>assistant" + "".join(tags)
    )
    found = markers(source, ["<t>", *tags], ["</s>"])
    assert found.ending == {"<t>"}


def test_a_marker_that_is_used_inside_one_reply_does_not_end_it():
    found = markers(CHANNELS, ["<|start|>", "<|end|>", "<|message|>"], ["<|return|>"])
    assert found.ending == set()
    assert "<|start|>" in found.inner


def test_a_reasoning_tag_that_is_the_first_marker_of_a_reply_does_not_end_it():
    turn = "{{ m.role }}: {{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}\n"
    found = markers(template(turn, "assistant: <think></think>"), ["<think>", "</think>"])
    assert found.ending == {"\nuser:"}
    assert not found.inner


@pytest.mark.parametrize("source", ["{{ raise_exception('no') }}", "{% if %}", None])
def test_a_broken_or_missing_template_has_no_markers(source):
    assert not markers(source).ending
