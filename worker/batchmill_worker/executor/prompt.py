"""A request's prompt as token ids."""

from __future__ import annotations

import re
import secrets
from array import array
from datetime import datetime
from typing import TYPE_CHECKING

from batchmill.request import Message, Request
from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.markers import any_of, find_turn_markers
from batchmill_worker.executor.template import ChatTemplate

if TYPE_CHECKING:
    from batchmill_worker.executor.llama import Vocabulary


class PromptBuilder:
    def __init__(self, vocabulary: Vocabulary, template_source: str | None) -> None:
        self._vocabulary = vocabulary
        self._template = ChatTemplate(
            template_source,
            vocabulary.spelling(vocabulary.bos),
            vocabulary.spelling(vocabulary.eos),
        )
        specials = vocabulary.specials
        ends = [text for text, token in specials.items() if token.id in vocabulary.end_tokens]
        self.markers = find_turn_markers(self._template, specials, ends)
        turns = self.markers.ending | self.markers.spared
        guarded = [text for text, token in specials.items() if token.is_control or text in turns]
        self._guarded = re.compile(f"({any_of(guarded)})")
        # llama.cpp matches these even in plain text, unless it is cut inside them.
        uncut = any_of(text for text in guarded if not specials[text].is_control)
        self._inside_uncut = re.compile(f"(?=(?:{uncut})).", re.DOTALL)

    def build(self, request: Request, date: datetime | None = None) -> array[int]:
        """The tokens, with BOS once if the model wants it. A raw prompt may hold special tokens."""
        vocabulary = self._vocabulary
        if request.messages:
            tokens = self._chat(request.messages, date)
        else:
            tokens = vocabulary.tokenize(request.prompt or "", parse_special=True)
        if vocabulary.wants_bos and vocabulary.bos is not None and vocabulary.bos not in tokens[:1]:
            tokens.insert(0, vocabulary.bos)
        if not tokens:
            raise JobError("empty_prompt", "the prompt has no tokens in this model's vocabulary")
        return tokens

    def _chat(self, messages: list[Message], date: datetime | None) -> array[int]:
        """A special token typed in a message passes the template as a stand-in, and stays text."""
        stand_ins: dict[str, str] = {}

        def hide(match: re.Match[str]) -> str:
            return stand_ins.setdefault(match[0], secrets.token_hex(16))

        text = self._template.render(
            [{"role": m.role, "content": self._guarded.sub(hide, m.content)} for m in messages],
            date=date,
        )
        if not stand_ins:
            return self._vocabulary.tokenize(text, parse_special=True)
        return self._tokenize_with_stand_ins(text, {v: k for k, v in stand_ins.items()})

    def _tokenize_with_stand_ins(self, text: str, typed: dict[str, str]) -> array[int]:
        """Split at the template's own special tokens, as llama.cpp would have."""
        parts = self._guarded.split(text)
        plain, specials = parts[::2], [self._vocabulary.specials[part] for part in parts[1::2]]
        for index, special in enumerate(specials):
            if special.strips_left:
                plain[index] = plain[index].rstrip(" \t\n\v\f\r")
            if special.strips_right:
                plain[index + 1] = plain[index + 1].lstrip(" \t\n\v\f\r")
        stand_in = re.compile(any_of(typed))
        tokens = array("i")
        for index, part in enumerate(plain):
            tokens += self._tokenize_plain(stand_in.sub(lambda match: typed[match[0]], part))
            tokens.extend(special.id for special in specials[index : index + 1])
        return tokens

    def _tokenize_plain(self, text: str) -> array[int]:
        cuts = [match.end() for match in self._inside_uncut.finditer(text)]
        tokens = array("i")
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            tokens += self._vocabulary.tokenize(text[start:end], parse_special=False)
        return tokens
