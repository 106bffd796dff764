"""A job that wants its labels' probabilities. It samples no token.

Each fork in its labels runs as a sequence that takes one row of logits and ends. They share the
prompt through the prefix cache, as the choices of any job do.
"""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchmill.attempt import Checkpoint, Outcome
from batchmill.result import Failure
from batchmill_worker.executor.backend import Logits
from batchmill_worker.executor.generation import Generation
from batchmill_worker.executor.job import Job
from batchmill_worker.executor.sampling.distribution import Filters
from batchmill_worker.executor.sampling.labels import LabelTrie, Path
from batchmill_worker.executor.sampling.sampler import Draw


class _Fork(Generation):
    def __init__(
        self, reply: Generation, trie: LabelTrie, path: Path, on_end: Callable[[], int]
    ) -> None:
        super().__init__(0, replace(reply.rules, max_tokens=len(path) + 1), reply.params)
        self._trie, self._path, self._on_end = trie, path, on_end
        self.tokens.extend(path)
        self.saved_tokens = len(path)

    def prepare(self, logits: Logits) -> Draw:
        self._trie.record(self._path, logits)
        return Filters(), (0, 0)

    def device_draw(self) -> None:
        return None

    def advance(self, token: int) -> int:
        self.stop_cause = "max_tokens"
        return self._on_end()


class LabelJob(Job):
    def begin(self, trie: LabelTrie, replies: list[Generation], is_greedy: bool) -> None:
        self._trie, self._replies, self._is_greedy = trie, replies, is_greedy
        self.generations = [_Fork(replies[0], trie, path, self._end_fork) for path in trie.forks]
        self._end_fork()

    def checkpoints(self) -> list[Checkpoint]:
        return []

    def outcome(self, error: Failure | None = None) -> Outcome:
        if error:
            return self._outcome([self._replies[0].reply()], error)
        text = json.dumps(self._trie.probabilities(), ensure_ascii=False)
        return self._outcome([replace(g.reply(), probabilities=text) for g in self._replies])

    def outcome_in_turns(self) -> Iterator[Outcome | None]:
        yield self.outcome()

    def _end_fork(self) -> int:
        """After the last, the replies are written. Returns how many tokens that adds."""
        if not self.is_done:
            return 0
        chances = self._trie.probabilities()
        for reply in self._replies:
            if self._is_greedy:
                label = max(chances, key=chances.__getitem__)
            else:
                draw = random.Random(reply.params.seed)
                (label,) = draw.choices(list(chances), list(chances.values()))
            reply.start()
            for token in self._trie.reply(label):
                if not reply.stop_cause:
                    reply.advance(token)
        return sum(len(reply.tokens) for reply in self._replies)
