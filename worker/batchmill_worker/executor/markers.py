"""Find what opens a new turn, by rendering sample chats and reading between the messages."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.template import ChatTemplate

_QUESTION, _THOUGHT, _ANSWER, _FOLLOW_UP = "Zq1ask", "Zq2think", "Zq3answer", "Zq4again"
# What a marker looks like where the vocabulary has no token for it.
_TAG = r"<[^<>\s]+>|\[[A-Z_/]+\]"


@dataclass(frozen=True, slots=True)
class TurnMarkers:
    ending: frozenset[str] = frozenset()
    """Open a new turn, and so end a reply."""
    spared: frozenset[str] = frozenset()
    """Part the messages inside one reply."""


def any_of(texts: Iterable[str]) -> str:
    """A pattern for these literal texts, the longest first."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def find_turn_markers(
    template: ChatTemplate, specials: Collection[str], end_tokens: Collection[str]
) -> TurnMarkers:
    """`specials` spells all special tokens, and `end_tokens` those that end a reply."""
    question, follow_up = ({"role": "user", "content": text} for text in (_QUESTION, _FOLLOW_UP))
    answer = {"role": "assistant", "content": _ANSWER}
    thinking = {"thinking": _THOUGHT, "reasoning": _THOUGHT, "reasoning_content": _THOUGHT}
    chat = _render(template, [question, answer, follow_up]) or _render(
        template, [question, answer | thinking, follow_up]
    )
    # Some vocabularies hold runs of white space as special tokens.
    used = [text for text in specials if text.strip() and text in chat]
    marker = re.compile(f"{any_of(used)}|{_TAG}")
    after_end = re.compile(any_of(end_tokens))
    user_header = after_end.split(_between(chat, _ANSWER, _FOLLOW_UP))[-1]
    reply_header = after_end.split(_between(chat, _QUESTION, _ANSWER))[-1]
    # The rest of a reply's header may be the model's to write, as `<think>` is.
    found = {*marker.findall(user_header), *marker.findall(reply_header)[:1]}
    if not marker.search(user_header) and re.search(r"\w", user_header):
        # A header in plain words, such as "User:", counts at the start of a line.
        found.add(("\n" if "\n" in user_header else "") + user_header.strip().partition("\n")[0])
    inside = _inside_a_reply(template, question, answer | thinking)
    spared = frozenset(text for text in found if text in inside)
    if spared:
        # The reply is made of several messages, and the rest of their headers is no text either.
        spared |= {text for text in specials if text.strip() and text in inside}
    return TurnMarkers(ending=frozenset(found) - spared, spared=spared)


def _inside_a_reply(
    template: ChatTemplate, question: dict[str, str], answer: dict[str, str]
) -> str:
    """What a model would write itself before its answer, when it thinks first."""
    prompt = _render(template, [question])
    chat = _render(template, [question, answer], open_reply=False)
    header, whole = prompt.rpartition(_QUESTION)[2], _between(chat, _QUESTION, _ANSWER)
    return whole.removeprefix(header) if whole.startswith(header) else whole.partition(_THOUGHT)[2]


def _render(template: ChatTemplate, chat: list[dict[str, str]], open_reply: bool = True) -> str:
    try:
        return template.render(chat, open_reply=open_reply)
    except JobError:
        return ""


def _between(text: str, first: str, second: str) -> str:
    match = re.search(f"{first}(.*?){second}", text, re.DOTALL)
    return match[1] if match else ""
