"""Find what opens a new turn, by rendering sample chats and reading between the messages."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from batchmill_worker.executor.prompt.reasoning_format import find_reasoning_format
from batchmill_worker.executor.prompt.template import (
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    REASONING,
    ChatTemplate,
    between,
)

# What a marker looks like where the vocabulary has no token for it.
_TAG = r"<[^<>\s]+>|\[[A-Z_/]+\]"


@dataclass(frozen=True, slots=True)
class TurnMarkers:
    ending: frozenset[str] = frozenset()
    """The markers that open a new turn, and so end a reply."""
    inner: frozenset[str] = frozenset()
    """The markers between the messages of one reply. They neither end it nor appear in it."""


def any_of(texts: Iterable[str]) -> str:
    """A pattern for these literal texts, the longest first."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def find_turn_markers(
    template: ChatTemplate, specials: Collection[str], end_tokens: Collection[str]
) -> TurnMarkers:
    """`specials` spells all special tokens, and `end_tokens` those that end a reply."""
    question, follow_up = ({"role": "user", "content": text} for text in (QUESTION, FOLLOW_UP))
    answer = {"role": "assistant", "content": ANSWER}
    chat = template.sample([question, answer, follow_up])
    # Some vocabularies hold runs of white space as special tokens.
    used = [text for text in specials if text.strip() and text in chat]
    marker = re.compile(f"{any_of(used)}|{_TAG}")
    after_end = re.compile(any_of(end_tokens))
    user_header = after_end.split(between(chat, ANSWER, FOLLOW_UP))[-1]
    reply_header = after_end.split(between(chat, QUESTION, ANSWER))[-1]
    # The rest of a reply's header may be the model's to write, as `<think>` is.
    found = {*marker.findall(user_header), *marker.findall(reply_header)[:1]}
    if not marker.search(user_header) and re.search(r"\w", user_header):
        # A header in plain words, such as "User:", counts at the start of a line.
        found.add(("\n" if "\n" in user_header else "") + user_header.strip().partition("\n")[0])
    reasoning = find_reasoning_format(template, specials)
    if reasoning and not reasoning.closing_ends_turns:
        found -= {reasoning.opening, reasoning.closing}
    inside = _inside_a_reply(template, question, answer | {"reasoning_content": REASONING})
    if reasoning:
        inside += reasoning.opening + reasoning.closing + reasoning.bridge + reasoning.direct
    inner = frozenset(text for text in found if text in inside)
    if inner:
        # The reply is made of several messages, and the rest of their headers is no text either.
        inner |= {text for text in specials if text.strip() and text in inside}
    return TurnMarkers(ending=frozenset(found) - inner, inner=inner)


def _inside_a_reply(
    template: ChatTemplate, question: dict[str, str], answer: dict[str, str]
) -> str:
    """What a model would write itself before its answer, when it reasons first."""
    prompt = template.sample([question])
    chat = template.sample([question, answer], open_reply=False)
    header, whole = prompt.rpartition(QUESTION)[2], between(chat, QUESTION, ANSWER)
    return whole.removeprefix(header) if whole.startswith(header) else whole.partition(REASONING)[2]
