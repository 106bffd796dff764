import pytest

from batchmill_worker.executor.prompt.reasoning_format import ThinkingFormat, find_thinking_format
from batchmill_worker.executor.prompt.template import ChatTemplate

THINK = ThinkingFormat("<think>", "</think>", "\n\n")


def template(reply, prompt=""):
    """`reply` stands before an answer, with THOUGHT where the thinking goes."""
    source = (
        "{% for m in messages %}<turn>{{ m.role }}:{% if m.role == 'assistant' %}"
        + reply.replace("THOUGHT", "{{ m.reasoning }}")
        + "{% endif %}{{ m.content }}<end>"
        + "{% endfor %}{% if add_generation_prompt %}<turn>assistant:"
        + prompt
        + "{% endif %}"
    )
    return ChatTemplate(source, "", "")


def if_thought(text):
    return "{% if m.reasoning %}" + text + "{% endif %}"


CHANNELS = template(if_thought("<to>self<say>THOUGHT<end><turn>assistant:") + "<to>user<say>")


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (template(if_thought("<a:b>\nTHOUGHT\n</a:b>\n\n")), ("<a:b>", "</a:b>", "\n\n")),
        (template("<mull>THOUGHT</mull>", "<mull></mull>"), ("<mull>", "</mull>")),
        (
            template(if_thought("<ON>THOUGHT<OFF>") + "<TEXT>", "<ON>"),
            ("<ON>", "<OFF>", "<TEXT>", "<TEXT>"),
        ),
        (CHANNELS, ("<to>self<say>", "<end>", "<turn>assistant:<to>user<say>", "<to>user<say>")),
        (
            template(if_thought(" self<say>THOUGHT<more>") + " user<say>"),
            ("self<say>", "<more>", " user<say>", " user<say>"),
        ),
        (
            template("<in>idea<.>THOUGHT<out>idea<.><in>text<.>", "<in>idea<.>"),
            ("<in>idea<.>", "<out>idea<.>", "<in>text<.>"),
        ),
        (
            template(if_thought("THOUGHT\nSo, then:\n"), "Let me see:\n"),
            ("Let me see:", "So, then:", "\n"),
        ),
    ],
    ids=["tags", "always-there", "answer-header", "channels", "spaced", "spelled", "plain-words"],
)
def test_the_format_is_read_from_a_thought_in_the_history(chat_template, expected):
    assert find_thinking_format(chat_template, []) == ThinkingFormat(*expected)


def test_special_tokens_of_any_spelling_can_mark_thinking():
    found = find_thinking_format(template("◁THOUGHT▷¶", "◁"), ["◁", "▷", "¶"])
    assert found == ThinkingFormat("◁", "▷", "¶")


def test_known_tags_are_found_in_a_template_that_drops_thinking():
    switch = "{{ '<think></think>\\n\\n' if not enable_thinking }}"
    assert find_thinking_format(template("", switch), ["[THINK]", "[/THINK]"]) == THINK


def test_known_tags_are_found_in_the_vocabulary():
    found = find_thinking_format(template(""), ["[THINK]", "[/THINK]"])
    assert found == ThinkingFormat("[THINK]", "[/THINK]")


@pytest.mark.parametrize(
    "chat_template",
    [
        template(""),
        template("THOUGHT"),
        ChatTemplate("{% if %}", "", ""),
        ChatTemplate(None, "", ""),
    ],
    ids=["plain", "unmarked", "broken", "missing"],
)
def test_a_template_without_marked_thinking_has_no_format(chat_template):
    assert find_thinking_format(chat_template, ["<turn>", "<end>"]) is None


@pytest.mark.parametrize(
    ("prompt", "continued", "expected"),
    [
        ("bot:", None, "undecided"),
        ("bot:<think>\n", None, "thinking"),
        ("bot:<think>\n\n</think>\n\n", None, "answer"),
        ("bot:</think>", None, "answer"),
        ("user:<think> bot:", None, "undecided"),
        ("user:<think></think> bot:", None, "undecided"),
        ("bot:", "", "undecided"),
        ("bot:It is", "It is ", "answer"),
        ("bot:It is <think>", "It is <think>", "answer"),
        ("bot:<think>Hm", "<think>Hm", "thinking"),
        ("bot:<think>\nHm", "Hm", "thinking"),
        ("bot:<think>Hm</think>It", "<think>Hm</think>It", "answer"),
    ],
)
def test_the_phase_follows_from_the_end_of_the_prompt(prompt, continued, expected):
    assert THINK.phase_after(prompt, continued) == expected


def test_a_closing_marker_that_also_ends_the_question_decides_nothing():
    found = find_thinking_format(CHANNELS, [])
    assert found.phase_after("<turn>user:<to>self<say><end>") == "undecided"
    assert found.phase_after("<turn>user:hi<end><turn>assistant:") == "undecided"
    assert found.phase_after("<turn>assistant:<to>user<say>", "") == "answer"
