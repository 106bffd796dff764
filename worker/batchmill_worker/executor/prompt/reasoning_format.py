"""Find how a model marks its reasoning, by rendering sample chats and reading around it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from batchmill_worker.executor.prompt.template import (
    ANSWER,
    QUESTION,
    REASONING,
    ChatTemplate,
    between,
)

Phase = Literal["undecided", "reasoning", "answer"]

# For templates that leave reasoning out of the history, where no sample can show it.
_KNOWN_PAIRS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
_TAG = r"<[^<>\s]+>|\[[A-Z_/ ]+\]"
# A name between two tokens, where only the first token tells opening from closing.
_SPELLED_PAIR = re.compile(rf"((?:{_TAG})(\w+(?:{_TAG})))\s*{REASONING}\s*((?:{_TAG})\2)")


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    """Opens the reasoning at the start of a reply. No white space around it."""
    closing: str
    """The one marker that ends the reasoning."""
    bridge: str = ""
    """Exactly what the template puts between `closing` and the answer."""
    direct: str = ""
    """The header that the model writes itself before an answer with no reasoning."""
    closing_ends_turns: bool = field(default=False, compare=False)
    """`closing` ends the user's message too, so it says nothing at the end of a prompt."""

    def phase_after(self, prompt: str, continued: str | None = None) -> Phase:
        """Only the end of the prompt counts, so tags in earlier messages have no say."""
        begun = (continued or "").strip()
        phase = self._phase_at_end(prompt.rstrip().removesuffix(begun).rstrip())
        if not begun:
            return phase
        opened = phase == "reasoning" or begun.startswith(self.opening)
        return "reasoning" if opened and self.closing not in begun else "answer"

    def _phase_at_end(self, prompt: str) -> Phase:
        if prompt.endswith(self.opening):
            return "reasoning"
        closed = [self.bridge, self.direct, "" if self.closing_ends_turns else self.closing]
        if any(prompt.endswith(text.strip()) for text in closed if text.strip()):
            return "answer"
        return "undecided"


def find_reasoning_format(
    template: ChatTemplate, specials: Collection[str]
) -> ReasoningFormat | None:
    """`specials` spells the vocabulary's special tokens."""
    question = {"role": "user", "content": QUESTION}
    answer = {"role": "assistant", "content": ANSWER}

    def reply(message: dict[str, str]) -> str:
        chat = template.sample([question, message], open_reply=False, enable_thinking=True)
        return between(chat, QUESTION, ANSWER)

    on, off = (
        template.sample([question], enable_thinking=enabled).rpartition(QUESTION)[2]
        for enabled in (True, False)
    )
    plain, reasoned = reply(answer), reply(answer | {"reasoning_content": REASONING})
    before, _, after = reasoned.partition(REASONING)
    shown = _shown_pair(before, after, on, specials)
    pair = shown or _known_pair(template, specials)
    if pair is None:
        return None
    opening, closing = pair
    header = (before if shown and opening in before else on).partition(opening)[0]
    if header.rstrip() == on.rstrip():
        # White space that the prompt lacks is the model's to write.
        header = on
    direct = plain.removeprefix(header) if header and plain.startswith(header) else ""
    if not direct.strip() or opening in direct or closing in direct:
        direct = ""
    if shown:
        bridge = after.partition(closing)[2]
    else:
        bridge = direct or plain.partition(closing)[2] or off.partition(closing)[2]
    return ReasoningFormat(opening, closing, bridge, direct, closing_ends_turns=closing in header)


def _shown_pair(
    before: str, after: str, prompt: str, specials: Collection[str]
) -> tuple[str, str] | None:
    """`before` and `after` surround the reasoning in the history; `prompt` opens a new reply."""
    if spelled := _SPELLED_PAIR.search(before + REASONING + after):
        return spelled[1], spelled[3]
    before, after, prompt = before.rstrip(), after.strip(), prompt.rstrip()
    if not after:
        return None
    markers = [text for text in specials if text.strip() and text in before + after]
    markers += re.findall(_TAG, before + after)
    first_line = after.partition("\n")[0]
    closing = max(filter(after.startswith, markers), key=len, default=first_line).strip()
    shorter, longer = sorted((before, prompt), key=len)
    if closing.startswith("</") and before.endswith(twin := closing.replace("/", "", 1)):
        opening = twin
    elif shorter and shorter != longer and longer.startswith(shorter):
        opening = longer.removeprefix(shorter)
    else:
        # The template opens the reasoning itself, so the prompt does not show where that starts.
        opening = max(filter(before.endswith, markers), key=len, default="")
    return (opening.strip(), closing) if opening.strip() else None


def _known_pair(template: ChatTemplate, specials: Collection[str]) -> tuple[str, str] | None:
    # The source goes first: a vocabulary may hold tags that its model was never taught.
    named = [pair for pair in _KNOWN_PAIRS if any(map(template.mentions, pair))]
    held = [pair for pair in _KNOWN_PAIRS if pair[1] in specials]
    return next(iter(named + held), None)
