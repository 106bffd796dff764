"""Label probabilities, against logits from a context that holds nothing else."""

import json
import math
from collections import Counter

import numpy as np
import pytest

from batchmill import InputError
from batchmill.request import parse_request
from tests.support.executors import Executor, assignment, logits_alone, run_interrupted, token_ids
from tests.support.tiny_models import REASONING, Vocab, write_random_model

LABELS = ["a", "ab", "abcd", "abce", "x", "é"]
ASK = {"guided_choice": LABELS, "choice_probabilities": True}


@pytest.fixture(scope="module")
def executor(tiny_model):
    return Executor(tiny_model)


def expected(executor, model, request):
    (job,) = executor.intake.prepare([assignment(request, **ASK)]).jobs
    ends = executor.intake.grammars.end_tokens
    paths = {label: [*(Vocab().id(bytes([b])) for b in label.encode()), None] for label in LABELS}
    found = {}
    for label, path in paths.items():
        rows = np.exp(logits_alone(model, [*job.prompt, *path[:-1]])[len(job.prompt) - 1 :])
        found[label] = 1
        for depth, row in enumerate(rows):
            branches = {p[depth] for p in paths.values() if p[:depth] == path[:depth]}
            weights = {b: row[ends if b is None else b].sum() for b in branches}
            found[label] *= weights[path[depth]] / sum(weights.values())
    return found


def test_each_label_gets_the_product_along_its_path(executor, tiny_model):
    prompts = ["Hi", "Ho", {"prompt": "Go"}]
    for request, outcome in zip(prompts, executor.run(prompts, **ASK), strict=True):
        (reply,) = outcome.replies
        chances = json.loads(reply.probabilities)
        assert list(chances) == LABELS
        assert chances == pytest.approx(expected(executor, tiny_model, request), abs=0.01)
        assert math.isclose(sum(chances.values()), 1)
        assert (reply.text, reply.finish_reason) == (max(chances, key=chances.get), "stop")
        assert reply.tokens == len(reply.text.encode()) + 1


def test_it_costs_the_prompt_and_the_way_to_each_fork(tiny_model, steps):
    executor = Executor(tiny_model)
    steps.clear()
    (outcome,) = executor.run(["Hi " * 30], guided_choice=["yes", "no"], choice_probabilities=True)
    assert steps == [outcome.prompt_tokens]
    steps.clear()
    (outcome,) = executor.run(["Ho " * 30], **ASK)
    assert sum(steps) <= outcome.prompt_tokens - outcome.cached_tokens + 1 + 2 + 3


def test_a_sampled_reply_is_a_seeded_draw_from_them(executor):
    first, again = executor.run(["Hi", "Hi"], **ASK, temperature=1, seed=3, n=1000)
    assert [r.text for r in first.replies] == [r.text for r in again.replies]
    counts = Counter(reply.text for reply in first.replies)
    shares = {label: counts[label] / 1000 for label in LABELS}
    assert shares == pytest.approx(json.loads(first.replies[0].probabilities), abs=0.05)


def test_one_label_a_repeated_one_and_a_small_budget(executor):
    reply = executor.reply("Hi", guided_choice=["abc", "abc"], choice_probabilities=True)
    assert (reply.text, reply.probabilities) == ("abc", '{"abc": 1.0}')
    reply = executor.reply(
        "Hi", guided_choice=["ab", "ac"], choice_probabilities=True, max_tokens=1
    )
    assert (reply.text, reply.finish_reason, len(token_ids(reply))) == ("a", "length", 1)


def test_it_starts_anew_when_it_is_withdrawn(tiny_model):
    executor = Executor(tiny_model, parallel=1)
    job = assignment("Hi", **ASK)
    executor.engine.add(executor.intake.prepare([job]).jobs)
    executor.engine.step()
    assert executor.engine.withdraw({job.key}) == ([], [job.key])
    outcome, _ = run_interrupted(executor, job, 99)
    assert outcome.replies[0].text in LABELS


def test_a_label_must_fit_the_context(tiny_model):
    (outcome,) = Executor(tiny_model, context=6).run([{"prompt": "Go"}], **ASK)
    assert outcome.error.code == "context_length_exceeded"


def test_a_reasoning_model_answers_at_once(tmp_path):
    vocab = Vocab(user_defined=("<think>", "</think>"))
    executor = Executor(write_random_model(tmp_path / "m.gguf", vocab=vocab, template=REASONING))
    (job,) = executor.intake.prepare([assignment("Hi", **ASK)]).jobs
    assert executor.intake._prompts.spell(job.prompt).rstrip().endswith("</think>")
    assert executor.reply("Hi", **ASK).text in LABELS


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"guided_regex": "a"}, "needs labels"), (ASK | {"logprobs": True}, "keep one")],
)
def test_what_does_not_go_with_it_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        parse_request("Hi", defaults={"choice_probabilities": True} | fields)
