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


class _Scored(NamedTuple):
    token: int
    offset: int
    """In characters, in the choice's text."""
    logprob: float | None
    top: list[tuple[int, float]]


def of_chat(spell: Spell, _job: Job, generation: Generation) -> str:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": _name(spell(token)), "logprob": logprob, "bytes": list(spell(token))}

    content = [
        {**entry(scored.token, scored.logprob), "top_logprobs": [entry(*top) for top in scored.top]}
        for scored in _answer(generation)
    ]
    return _compact({"content": content, "refusal": None})


def of_completion(spell: Spell, job: Job, generation: Generation) -> str:
    def name(token: int) -> str:
        return _name(spell(token), "bytes:")

    def likeliest(scored: _Scored) -> dict[str, float] | None:
        """With the token itself. Of two that are spelt alike, the likelier stands."""
        if scored.logprob is None:
            return None
        found: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            found.setdefault(name(token), logprob)
        return found

    tokens = [*_prompt(spell, job, generation), *_answer(generation)]
    return _compact(
        {
            "tokens": [name(scored.token) for scored in tokens],
            "token_logprobs": [scored.logprob for scored in tokens],
            "top_logprobs": [likeliest(scored) for scored in tokens],
            "text_offset": [scored.offset for scored in tokens],
        }
    )


def _prompt(spell: Spell, job: Job, generation: Generation) -> Iterator[_Scored]:
    if job.scores is None:
        return
    records = [(None, []), *_records(job.scores.records, generation)]
    offsets = _offsets_in(generation.rules.echo, map(spell, job.prompt))
    for token, offset, record in zip(job.prompt, offsets, records, strict=True):
        yield _Scored(token, offset, *record)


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


def _answer(generation: Generation) -> Iterator[_Scored]:
    """The tokens of the text: no thinking, no end token, and none that a stop string removed."""
    rules, transcript = generation.rules, generation.transcript
    lead, shown = transcript.lead, []
    for token, record in zip(
        generation.tokens, _records(generation.scores, generation), strict=True
    ):
        piece = rules.pieces[token]
        if piece[lead:] and token not in rules.end_tokens:
            shown.append((token, piece[lead:], record))
        lead = max(0, lead - len(piece))
    end = len(transcript.text())
    offsets = _offsets((piece for _, piece, _ in shown), len(rules.echo))
    for (token, _, record), offset in zip(shown, offsets, strict=True):
        if offset < end:
            yield _Scored(token, offset, *record)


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
