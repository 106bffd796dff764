"""Logprobs as the JSON of OpenAI's chat and completions endpoints."""

from __future__ import annotations

import codecs
import json
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchmill_worker.executor.output.transcript import Transcript
from batchmill_worker.executor.sampling.logprobs import PromptLogprobs, record_type

_Top = list[tuple[int, float]]


class _Entry(NamedTuple):
    token: int
    offset: int
    """In characters, in the choice's text."""
    logprob: float | None
    top: _Top


@dataclass(frozen=True, slots=True)
class LogprobsJson:
    """Formats the logprobs of one job's finished choices."""

    is_chat: bool
    top: int
    """How many of the likeliest tokens each record holds."""
    pieces: list[bytes]
    spell: Callable[[int], bytes]
    """As `pieces`, but gives a control token's name."""
    end_tokens: Collection[int]
    echo: str
    prompt: PromptLogprobs | None

    def format(self, tokens: array[int], records: bytearray, transcript: Transcript) -> str:
        answer = self._answer_entries(tokens, records, transcript)
        if self.is_chat:
            return _compact(self._chat(answer))
        return _compact(self._completion([*self._prompt_entries(), *answer]))

    def _chat(self, entries: Iterable[_Entry]) -> dict[str, Any]:
        def describe(token: int, logprob: float | None) -> dict[str, Any]:
            piece = self.spell(token)
            return {"token": _name(piece), "logprob": logprob, "bytes": list(piece)}

        content = [
            describe(entry.token, entry.logprob)
            | {"top_logprobs": [describe(*top) for top in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _completion(self, entries: list[_Entry]) -> dict[str, Any]:
        def name(token: int) -> str:
            return _name(self.spell(token), "bytes:")

        def likeliest(entry: _Entry) -> dict[str, float] | None:
            """Includes the chosen token. If two tokens are spelt alike, the likelier is kept."""
            if entry.logprob is None:
                return None
            found: dict[str, float] = {}
            for token, logprob in (*entry.top, (entry.token, entry.logprob)):
                found.setdefault(name(token), logprob)
            return found

        return {
            "tokens": [name(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [likeliest(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }

    def _prompt_entries(self) -> Iterator[_Entry]:
        if self.prompt is None:
            return
        records = [(None, []), *self._unpack(self.prompt.records)]
        offsets = _offsets_in(self.echo, map(self.spell, self.prompt.tokens))
        for token, offset, record in zip(self.prompt.tokens, offsets, records, strict=True):
            yield _Entry(token, offset, *record)

    def _answer_entries(
        self, tokens: array[int], records: bytearray, transcript: Transcript
    ) -> Iterator[_Entry]:
        """Leaves out the reasoning, the end token, and tokens that a stop string removed."""
        to_skip, shown = transcript.answer_start, []
        for token, record in zip(tokens, self._unpack(records), strict=True):
            piece = self.pieces[token]
            if piece[to_skip:] and token not in self.end_tokens:
                shown.append((token, piece[to_skip:], record))
            to_skip = max(0, to_skip - len(piece))
        end = len(transcript.text())
        offsets = _offsets((piece for _, piece, _ in shown), len(self.echo))
        for (token, _, record), offset in zip(shown, offsets, strict=True):
            if offset < end:
                yield _Entry(token, offset, *record)

    def _unpack(self, records: bytearray) -> Iterator[tuple[float | None, _Top]]:
        table = np.frombuffer(bytes(records), record_type(self.top))
        columns = (table[name].tolist() for name in ("logprob", "tokens", "logprobs"))
        for logprob, tokens, logprobs in zip(*columns, strict=True):
            yield logprob, list(zip(tokens, logprobs, strict=True))


def _offsets_in(text: str, pieces: Iterable[bytes]) -> Iterator[int]:
    """A tokenizer may add BOS, and add or drop white space beside a special token."""
    decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for part in map(decoder.decode, pieces):
        if not text.startswith(part, offset):
            part = part.removeprefix(" ")
        while not text.startswith(part, offset) and text[offset : offset + 1].isspace() and offset:
            offset += 1
        yield offset
        offset += len(part) * text.startswith(part, offset)


def _offsets(pieces: Iterable[bytes], offset: int) -> Iterator[int]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for piece in pieces:
        yield offset
        offset += len(decoder.decode(piece))


def _name(piece: bytes, prefix: str = "") -> str:
    """Part of a character is escaped, as OpenAI does. So is NUL, which jsonb cannot hold."""
    text = piece.decode(errors="ignore")
    if "\0" not in text and len(text.encode()) == len(piece):
        return text
    return prefix + "".join(f"\\x{byte:02x}" for byte in piece)


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
