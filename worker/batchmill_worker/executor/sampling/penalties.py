"""Lower the logits of tokens that have already been used."""

from array import array

import numpy as np

from batchmill.request import Request
from batchmill_worker.executor.backend import Logits, Tokens


class Penalties:
    """Presence and frequency count the reply's tokens; repetition also counts the prompt's."""

    def __init__(self, request: Request, prompt_tokens: Tokens) -> None:
        """`prompt_tokens` may leave out duplicates."""
        self._presence = request.presence_penalty or 0.0
        self._frequency = request.frequency_penalty or 0.0
        self._repetition = request.repetition_penalty or 1.0
        self._prompt_tokens = prompt_tokens
        self._places: dict[int, int] = {}
        self._tokens = array("q")
        self._amounts = array("f")

    def record(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._tokens))
        if place == len(self._tokens):
            self._tokens.append(token)
            self._amounts.append(self._presence)
        self._amounts[place] += self._frequency

    def apply(self, logits: Logits) -> None:
        tokens = np.frombuffer(self._tokens, np.int64)
        if (factor := self._repetition) != 1:
            used = np.concatenate([self._prompt_tokens, tokens])
            values = logits[used]
            logits[used] = np.where(values > 0, values / factor, values * factor)
        logits[tokens] -= np.frombuffer(self._amounts, np.float32)


def has_penalties(request: Request) -> bool:
    repeats = request.repetition_penalty not in (None, 1)
    return bool(request.presence_penalty or request.frequency_penalty or repeats)
