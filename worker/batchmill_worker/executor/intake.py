"""Turn an assignment into a sequence that is ready to run, or say why it cannot."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import ValidationError

from batchmill.request import Assignment, Request
from batchmill.result import Outcome
from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.prompt import PromptBuilder
from batchmill_worker.executor.sampling import Sampler
from batchmill_worker.executor.sequence import Limits, Sequence

if TYPE_CHECKING:
    from batchmill_worker.executor.llama import Model


class Intake:
    def __init__(self, model: Model, context: int) -> None:
        self._vocabulary = vocabulary = model.vocabulary
        self._context = context
        self._prompts = PromptBuilder(vocabulary, model.chat_template)
        markers, specials = self._prompts.markers, vocabulary.specials
        self._end_tokens = vocabulary.end_tokens | {
            specials[text].id for text in markers.ending if text in specials
        }
        self._end_strings = sorted(markers.ending - specials.keys())
        self._pieces = vocabulary.pieces()
        for text in markers.spared & specials.keys():
            self._pieces[specials[text].id] = b""

    def prepare(self, assignments: list[Assignment]) -> tuple[list[Sequence], list[Outcome]]:
        """The sequences, with shared prefixes side by side, and the jobs that end at once."""
        sequences, outcomes = [], []
        for assignment in assignments:
            try:
                sequence = self._sequence(assignment)
            except JobError as error:
                outcomes.append(Outcome(*assignment.key, error=error.failure))
                continue
            if sequence.ended:
                outcomes.append(sequence.outcome())
            else:
                sequences.append(sequence)
        return sorted(sequences, key=lambda sequence: sequence.tokens), outcomes

    def _sequence(self, assignment: Assignment) -> Sequence:
        request = self._request(assignment.body)
        tokens = self._prompts.build(request, assignment.created_at)
        if len(tokens) >= self._context:
            raise JobError(
                "context_length_exceeded",
                f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in the "
                f"context of {self._context}; shorten it or raise --context and --kv-cache",
            )
        banned = [*self._vocabulary.suppressed, *(self._end_tokens if request.ignore_eos else ())]
        limits = Limits(
            context=self._context,
            max_tokens=request.max_tokens,
            end_tokens=self._end_tokens,
            stops=request.stop or (),
            end_strings=self._end_strings if request.messages and not request.ignore_eos else (),
        )
        sampler = Sampler(request, assignment.seed, banned)
        sequence = Sequence(
            *assignment.key, tokens, sampler, limits, self._pieces, assignment.priority
        )
        sequence.resume(assignment.token_ids)
        return sequence

    def _request(self, body: str) -> Request:
        try:
            request = Request.model_validate_json(body)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise JobError(
                "invalid_request",
                f"{field}: this worker cannot read it; run the producer's version of batchmill",
            ) from None
        highest = max(request.logit_bias or (0,))
        if highest >= self._vocabulary.size:
            raise JobError(
                "invalid_request",
                f"logit_bias: token {highest} is outside the vocabulary of {self._vocabulary.size}",
            )
        return request
