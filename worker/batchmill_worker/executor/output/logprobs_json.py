"""Scores as the JSON of OpenAI's two endpoints."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchmill_worker.executor.generation import Generation
from batchmill_worker.executor.job import Job
from batchmill_worker.executor.sampling.logprobs import record_type

Spell = Callable[[int], bytes]


class _Entry(NamedTuple):
    token: int
    offset: int
    """In characters, in the choice's text."""
    logprob: float | None
    top: list[tuple[int, float]]


def of_chat(spell: Spell, _job: Job, generation: Generation) -> str:
    def describe(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": _name(spell(token)), "logprob": logprob, "bytes": list(spell(token))}

    content = [
        {
            **describe(entry.token, entry.logprob),
            "top_logprobs": [describe(*top) for top in entry.top],
        }
        for entry in _answer(generation)
    ]
    return _compact({"content": content, "refusal": None})


def of_completion(spell: Spell, job: Job, generation: Generation) -> str:
    def name(token: int) -> str:
        return _name(spell(token), "bytes:")

    def likeliest(entry: _Entry) -> dict[str, float] | None:
        """With the token itself. Of two that are spelt alike, the likelier stands."""
        if entry.logprob is None:
            return None
        found: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            found.setdefault(name(token), logprob)
        return found

    tokens = [*_prompt(spell, job, generation), *_answer(generation)]
    return _compact(
        {
            "tokens": [name(entry.token) for entry in tokens],
            "token_logprobs": [entry.logprob for entry in tokens],
            "top_logprobs": [likeliest(entry) for entry in tokens],
            "text_offset": [entry.offset for entry in tokens],
        }
    )


def _prompt(spell: Spell, job: Job, generation: Generation) -> Iterator[_Entry]:
    if job.prompt_logprobs is None:
        return
    records = [(None, []), *_records(job.prompt_logprobs.records, generation)]
    offsets = _offsets_in(generation.rules.echo, map(spell, job.prompt))
    for token, offset, record in zip(job.prompt, offsets, records, strict=True):
        yield _Entry(token, offset, *record)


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


def _answer(generation: Generation) -> Iterator[_Entry]:
    """The tokens of the text: no thinking, no end token, and none that a stop string removed."""
    rules, transcript = generation.rules, generation.transcript
    answer_start, shown = transcript.answer_start, []
    for token, record in zip(
        generation.tokens, _records(generation.logprobs, generation), strict=True
    ):
        piece = rules.pieces[token]
        if piece[answer_start:] and token not in rules.end_tokens:
            shown.append((token, piece[answer_start:], record))
        answer_start = max(0, answer_start - len(piece))
    end = len(transcript.text())
    offsets = _offsets((piece for _, piece, _ in shown), len(rules.echo))
    for (token, _, record), offset in zip(shown, offsets, strict=True):
        if offset < end:
            yield _Entry(token, offset, *record)


def _records(
    scores: bytearray, generation: Generation
) -> Iterator[tuple[float | None, list[tuple[int, float]]]]:
    table = np.frombuffer(bytes(scores), record_type(generation.rules.top_logprobs or 0))
    columns = (table[name].tolist() for name in ("logprob", "tokens", "logprobs"))
    for logprob, tokens, logprobs in zip(*columns, strict=True):
        yield logprob, list(zip(tokens, logprobs, strict=True))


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
