import pytest

from batchmill_worker.executor.prompt.reasoning_format import ReasoningFormat, find_reasoning_format
from batchmill_worker.executor.prompt.template import ChatTemplate

THINK = ReasoningFormat("<think>", "</think>", "\n\n")


def template(reply, prompt=""):
    """`reply` stands before an answer, with REASONING where the reasoning goes."""
    source = (
        "{% for m in messages %}<turn>{{ m.role }}:{% if m.role == 'assistant' %}"
        + reply.replace("REASONING", "{{ m.reasoning }}")
        + "{% endif %}{{ m.content }}<end>"
        + "{% endfor %}{% if add_generation_prompt %}<turn>assistant:"
        + prompt
        + "{% endif %}"
    )
    return ChatTemplate(source, "", "")


def if_reasoning(text):
    return "{% if m.reasoning %}" + text + "{% endif %}"


CHANNELS = template(if_reasoning("<to>self<say>REASONING<end><turn>assistant:") + "<to>user<say>")


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (template(if_reasoning("<a:b>\nREASONING\n</a:b>\n\n")), ("<a:b>", "</a:b>", "\n\n")),
        (template("<mull>REASONING</mull>", "<mull></mull>"), ("<mull>", "</mull>")),
        (
            template(if_reasoning("<ON>REASONING<OFF>") + "<TEXT>", "<ON>"),
            ("<ON>", "<OFF>", "<TEXT>", "<TEXT>"),
        ),
        (CHANNELS, ("<to>self<say>", "<end>", "<turn>assistant:<to>user<say>", "<to>user<say>")),
        (
            template(if_reasoning(" self<say>REASONING<more>") + " user<say>"),
            ("self<say>", "<more>", " user<say>", " user<say>"),
        ),
        (
            template("<in>idea<.>REASONING<out>idea<.><in>text<.>", "<in>idea<.>"),
            ("<in>idea<.>", "<out>idea<.>", "<in>text<.>"),
        ),
        (
            template(if_reasoning("REASONING\nSo, then:\n"), "Let me see:\n"),
            ("Let me see:", "So, then:", "\n"),
        ),
    ],
    ids=["tags", "always-there", "answer-header", "channels", "spaced", "spelled", "plain-words"],
)
def test_the_format_is_read_from_reasoning_in_the_history(chat_template, expected):
    assert find_reasoning_format(chat_template, []) == ReasoningFormat(*expected)


def test_special_tokens_of_any_spelling_can_mark_reasoning():
    found = find_reasoning_format(template("◁REASONING▷¶", "◁"), ["◁", "▷", "¶"])
    assert found == ReasoningFormat("◁", "▷", "¶")


def test_known_tags_are_found_in_a_template_that_drops_reasoning():
    switch = "{{ '<think></think>\\n\\n' if not enable_thinking }}"
    assert find_reasoning_format(template("", switch), ["[THINK]", "[/THINK]"]) == THINK


def test_known_tags_are_found_in_the_vocabulary():
    found = find_reasoning_format(template(""), ["[THINK]", "[/THINK]"])
    assert found == ReasoningFormat("[THINK]", "[/THINK]")


@pytest.mark.parametrize(
    "chat_template",
    [
        template(""),
        template("REASONING"),
        ChatTemplate("{% if %}", "", ""),
        ChatTemplate(None, "", ""),
    ],
    ids=["plain", "unmarked", "broken", "missing"],
)
def test_a_template_without_marked_reasoning_has_no_format(chat_template):
    assert find_reasoning_format(chat_template, ["<turn>", "<end>"]) is None


@pytest.mark.parametrize(
    ("prompt", "continued", "expected"),
    [
        ("bot:", None, "undecided"),
        ("bot:<think>\n", None, "reasoning"),
        ("bot:<think>\n\n</think>\n\n", None, "answer"),
        ("bot:</think>", None, "answer"),
        ("user:<think> bot:", None, "undecided"),
        ("user:<think></think> bot:", None, "undecided"),
        ("bot:", "", "undecided"),
        ("bot:It is", "It is ", "answer"),
        ("bot:It is <think>", "It is <think>", "answer"),
        ("bot:<think>Hm", "<think>Hm", "reasoning"),
        ("bot:<think>\nHm", "Hm", "reasoning"),
        ("bot:<think>Hm</think>It", "<think>Hm</think>It", "answer"),
    ],
)
def test_the_phase_follows_from_the_end_of_the_prompt(prompt, continued, expected):
    assert THINK.phase_after(prompt, continued) == expected


def test_a_closing_marker_that_also_ends_the_question_decides_nothing():
    found = find_reasoning_format(CHANNELS, [])
    assert found.phase_after("<turn>user:<to>self<say><end>") == "undecided"
    assert found.phase_after("<turn>user:hi<end><turn>assistant:") == "undecided"
    assert found.phase_after("<turn>assistant:<to>user<say>", "") == "answer"
