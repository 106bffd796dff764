"""A request's prompt as token ids."""

from __future__ import annotations

import re
import secrets
from array import array
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from batchmill.request import Request, structure_of
from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.prompt.markers import any_of, find_turn_markers
from batchmill_worker.executor.prompt.reasoning_format import Phase, find_reasoning_format
from batchmill_worker.executor.prompt.template import ChatTemplate

if TYPE_CHECKING:
    from batchmill_worker.executor.llama.bindings import Vocabulary

_SCHEMA_NOTE = "Reply with JSON that matches this schema:"


class Prompt(NamedTuple):
    tokens: array[int]
    phase: Phase = "answer"
    """Where a reply to it begins."""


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
        self.reasoning = find_reasoning_format(self._template, specials)
        turns = self.markers.ending | self.markers.inner
        guarded = [text for text, token in specials.items() if token.is_control or text in turns]
        self._guarded = re.compile(f"({any_of(guarded)})")
        # llama.cpp matches these even in plain text, unless it is cut inside them.
        uncut = any_of(text for text in guarded if not specials[text].is_control)
        self._inside_uncut = re.compile(f"(?=(?:{uncut})).", re.DOTALL)

    def build(self, request: Request, date: datetime | None = None) -> Prompt:
        """Starts with one BOS if the model wants it. A raw prompt may hold special tokens."""
        vocabulary = self._vocabulary
        if isinstance(request.prompt, list):
            self.check_tokens("prompt", request.prompt)
            return Prompt(array("i", request.prompt))
        if request.messages:
            prompt = self._chat(request, date)
        else:
            prompt = Prompt(vocabulary.tokenize(request.prompt or "", parse_special=True))
        tokens = prompt.tokens
        if vocabulary.wants_bos and vocabulary.bos is not None and vocabulary.bos not in tokens[:1]:
            tokens.insert(0, vocabulary.bos)
        if not tokens:
            raise JobError("empty_prompt", "the prompt has no tokens in this model's vocabulary")
        return prompt

    def without_reasoning(self, prompt: Prompt) -> Prompt:
        """With what a model writes that goes straight to its answer."""
        if self.reasoning is None or prompt.phase == "answer":
            return prompt
        form = self.reasoning
        text = form.closing + form.bridge
        if prompt.phase == "undecided":
            text = form.direct or form.opening + text
        tokens = array("i", prompt.tokens)
        specials = self._vocabulary.specials
        for part in re.split(f"({any_of(s for s in specials if s.strip() and s in text)})", text):
            if part in specials:
                tokens.append(specials[part].id)
            else:
                tokens.extend(self._vocabulary.tokenize_continuation(part.encode()))
        return Prompt(tokens)

    def spell(self, tokens: Iterable[int]) -> str:
        """What the model reads, special tokens included."""
        pieces, spelling = self._vocabulary.pieces(), self._vocabulary.spelling
        return b"".join(pieces[t] or spelling(t).encode() for t in tokens).decode(errors="replace")

    def check_tokens(self, field: str, tokens: Iterable[int]) -> None:
        if (highest := max(tokens, default=0)) >= (size := self._vocabulary.size):
            raise JobError(
                "invalid_request", f"{field}: token {highest} is outside the vocabulary of {size}"
            )

    def _chat(self, request: Request, date: datetime | None) -> Prompt:
        """A special token typed in a message stays text: the template sees a stand-in for it."""
        stand_ins: dict[str, str] = {}

        def stand_in(match: re.Match[str]) -> str:
            return stand_ins.setdefault(match[0], secrets.token_hex(16))

        def hide(value: Any) -> Any:
            if isinstance(value, dict):
                return {hide(key): hide(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(hide, value))
            return self._guarded.sub(stand_in, value) if isinstance(value, str) else value

        messages = hide(_messages(request))
        continued = bool(request.continue_final_message)
        effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        text = self._template.render(
            messages,
            open_reply=not continued and request.add_generation_prompt is not False,
            continue_last=continued,
            variables=effort | hide(request.chat_template_kwargs or {}),
            date=date,
        )
        if stand_ins:
            tokens = self._tokenize_with_stand_ins(text, {v: k for k, v in stand_ins.items()})
        else:
            tokens = self._vocabulary.tokenize(text, parse_special=True)
        if self.reasoning is None:
            return Prompt(tokens)
        last = messages[-1]["content"] if continued else None
        return Prompt(tokens, self.reasoning.phase_after(text, last))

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


def _messages(request: Request) -> list[dict[str, str]]:
    messages = [message.model_dump(exclude_none=True) for message in request.messages or ()]
    structure = structure_of(request) if request.schema_in_prompt else None
    if structure and structure.kind == "json":
        # Early, where jobs can share it, and in no new message: some templates have no system role.
        first, note = messages[0], f"{_SCHEMA_NOTE}\n{structure.source}"
        parts = [note, first["content"]] if first["role"] == "user" else [first["content"], note]
        first["content"] = "\n\n".join(parts)
    return messages
