"""The executor's parts, driven inside the test's own process."""

import numpy as np

from batchmill.request import Assignment, parse_request
from batchmill_worker.executor import llama
from batchmill_worker.executor.backend import Chunk
from batchmill_worker.executor.process import set_up
from batchmill_worker.executor.protocol import Options, Setup, Sizes


class Executor:
    def __init__(self, model_path, **options):
        setup = Setup(model_path, Options(**{"parallel": 4, "threads": 1, **options}))
        self.ready, self.intake, self.engine = set_up(setup)
        self.most_running = 0

    def run(self, requests, **defaults):
        """The outcomes, in the order of `requests`. Greedy unless told otherwise."""
        parsed = [parse_request(r, defaults={"temperature": 0, **defaults}) for r in requests]
        sequences, outcomes = self.intake.prepare(
            [
                Assignment(str(index), 1, request.model_dump_json(), request.seed or 0)
                for index, request in enumerate(parsed)
            ]
        )
        scheduler = self.engine.scheduler
        scheduler.add(sequences)
        while scheduler.has_work:
            outcomes += self.engine.step()
            self.most_running = max(self.most_running, len(scheduler.running))
        return sorted(outcomes, key=lambda outcome: int(outcome.job_id))

    def reply(self, request, **defaults):
        (outcome,) = self.run([request], **defaults)
        assert outcome.error is None
        return outcome.replies[0]


def token_ids(reply):
    return np.frombuffer(reply.token_ids, "<i4").tolist()


def summary(reply):
    return reply.text, reply.finish_reason, reply.stop_cause, len(token_ids(reply))


def assert_greedy(model_path, prompt, reply, banned=()):
    """Each token is the best one, within rounding, for a sequence that has a context to itself."""
    model = llama.Model(model_path)
    tokens = model.vocabulary.tokenize(prompt, parse_special=True)
    context = llama.Context(model, Sizes(parallel=1, context=2048, kv_cache=2048, threads=1))
    for position, token in enumerate(tokens[:-1]):
        context.decode([Chunk(0, position, [token], False)])
    fed = tokens[-1]
    for position, token in enumerate(token_ids(reply), len(tokens) - 1):
        logits = context.decode([Chunk(0, position, [fed], True)])[0]
        logits[list(banned)] = -np.inf
        assert logits[token] > logits.max() - 0.1, f"token at position {position + 1}"
        fed = token
