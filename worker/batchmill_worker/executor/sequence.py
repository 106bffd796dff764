"""One job's generation: its tokens, its text, and when it ends."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from batchmill.result import Checkpoint, Failure, FinishReason, Outcome, Reply, StopCause
from batchmill_worker.executor.backend import Logits
from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.sampling import Sampler
from batchmill_worker.executor.text import TextStream

_FINISH_REASONS: dict[StopCause, FinishReason] = {
    "end_token": "stop",
    "stop_string": "stop",
    "max_tokens": "length",
    "context": "length",
}


@dataclass(frozen=True, slots=True)
class Limits:
    context: int
    max_tokens: int | None = None
    end_tokens: Collection[int] = ()
    stops: Collection[str] = ()
    end_strings: Collection[str] = ()
    """Turn markers that the vocabulary spells in ordinary tokens."""


@dataclass(slots=True, eq=False)
class Sequence:
    job_id: str
    attempt: int
    tokens: array[int]
    """The prompt, then what has been generated."""
    sampler: Sampler
    limits: Limits
    pieces: list[bytes]
    """The bytes of each token of the vocabulary."""
    priority: int = 0

    prompt_length: int = field(init=False)
    arrival: int = 0
    slot: int = -1
    computed: int = 0
    """How many of `tokens` are in the KV cache."""
    cached_tokens: int | None = None
    """The part of the prompt that was found in the cache at the first admission."""
    stop_cause: StopCause | None = None
    error: Failure | None = None
    _stream: TextStream = field(init=False)
    _text: list[str] = field(default_factory=list)
    """The text that has been released, in a piece for each checkpoint and then for each token."""
    _saved_tokens: int = 0
    _saved_pieces: int = 0
    _saved_characters: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._stream = TextStream([*self.limits.end_strings, *self.limits.stops])

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        """The tokens still to compute before the next can be sampled."""
        return len(self.tokens) - self.computed

    @property
    def ended(self) -> bool:
        return self.stop_cause is not None or self.error is not None

    def resume(self, token_ids: bytes) -> None:
        """Go on from a checkpoint. All of it is kept, even past this executor's context."""
        for token in np.frombuffer(token_ids, "<i4").tolist():
            self.tokens.append(token)
            self._text.append(self._stream.push(self.pieces[token]))
        self.checkpoint()
        self._check_limits()

    def checkpoint(self) -> Checkpoint | None:
        """What is new since the last one, if anything."""
        if self.generated == self._saved_tokens:
            return None
        text = "".join(self._text[self._saved_pieces :])
        self._text[self._saved_pieces :] = [text]
        checkpoint = Checkpoint(
            self.job_id,
            self.attempt,
            token_start=self._saved_tokens,
            token_ids=self._token_ids(self._saved_tokens),
            text_start=self._saved_characters,
            text=text,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens or 0,
        )
        self._saved_tokens, self._saved_pieces = self.generated, len(self._text)
        self._saved_characters += len(text)
        return checkpoint

    def advance(self, logits: Logits) -> None:
        try:
            self.append(self.sampler.sample(logits, self.generated))
        except JobError as error:
            self.error = error.failure

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.limits.end_tokens:
            self._end("end_token")
            return
        self._text.append(self._stream.push(self.pieces[token]))
        self._check_limits()

    def outcome(self) -> Outcome:
        """A job that failed on the way keeps its text and usage, with no finish reason."""
        reply = Reply(
            text="".join(self._text),
            token_ids=self._token_ids(0),
            finish_reason=self.stop_cause and _FINISH_REASONS[self.stop_cause],
            stop_cause=self.stop_cause,
            seed=self.sampler.seed,
        )
        return Outcome(
            self.job_id,
            self.attempt,
            replies=(reply,),
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens or 0,
            error=self.error,
        )

    def _token_ids(self, start: int) -> bytes:
        return np.asarray(self.tokens[self.prompt_length + start :], "<i4").tobytes()

    def _check_limits(self) -> None:
        if self._stream.stopped_by is not None:
            self._end("stop_string")
        elif self.generated == self.limits.max_tokens:
            self._end("max_tokens")
        elif len(self.tokens) >= self.limits.context:
            self._end("context")

    def _end(self, cause: StopCause) -> None:
        """A stop string that the last token completes, or lets stand, beats any other cause."""
        self._text.append(self._stream.flush())
        if (stop := self._stream.stopped_by) is not None:
            cause = "end_token" if stop in self.limits.end_strings else "stop_string"
        self.stop_cause = cause
