"""`n`, penalties and the rules for ending, on real llama.cpp."""

from collections import Counter

import numpy as np
import pytest

from batchmill.attempt import choice_seed
from tests.support.executors import (
    Executor,
    assignment,
    logits_alone,
    run_interrupted,
    summary,
    token_ids,
)
from tests.support.tiny_models import END_OF_TEXT, EOS, TURN, Vocab, write_scripted_model

ENDS = [EOS, TURN, END_OF_TEXT]
ID = Vocab().id


@pytest.fixture(scope="module")
def abc(tmp_path_factory):
    """Its logits do not depend on the shape of a batch."""
    path = tmp_path_factory.mktemp("models") / "abc.gguf"
    return write_scripted_model(path, [b"a", b"b", b"c"])


def test_each_choice_is_the_reply_to_its_own_seed_however_many_run_at_once(abc):
    job = {"prompt": "Go", "temperature": 9, "max_tokens": 12, "seed": 4}
    executor = Executor(abc, parallel=2)
    (outcome,) = executor.run([job], n=7)
    alone = [executor.reply({**job, "seed": choice_seed(4, index)}) for index in range(7)]
    assert [reply.index for reply in outcome.replies] == list(range(7))
    assert list(map(token_ids, outcome.replies)) == list(map(token_ids, alone))
    assert len({reply.text for reply in alone}) > 3
    assert (executor.most_running, outcome.cached_tokens) == (2, 0)


def test_neighbouring_seeds_share_no_choice():
    seeds = [choice_seed(seed, index) for seed in range(50) for index in range(50)]
    assert (len(set(seeds)), choice_seed(7, 0)) == (2500, 7)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 5, "stop": ["ab", "cc"]},
        {"n": 3, "presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.5},
        {"n": 3, "min_tokens": 9, "logprobs": 2, "echo": True},
        {"n": 3, "guided_regex": "(abé|c😀){2,9}"},
    ],
    ids=str,
)
def test_choices_resume_exactly_and_no_token_is_generated_twice(abc, fields):
    job = assignment({"prompt": "Go", "temperature": 9, "max_tokens": 20, **fields})
    executor = Executor(abc, parallel=2)
    whole, _ = run_interrupted(executor, job, 1000)
    once = executor.engine.generated_tokens
    resumed, checkpoints = run_interrupted(executor, job, 3)
    assert resumed.replies == whole.replies
    assert executor.engine.generated_tokens == 2 * once
    assert len({checkpoint.stretch.index for checkpoint in checkpoints}) > 1


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": -0.3}, {"repetition_penalty": 3}]
)
def test_penalties_follow_their_formulas(tiny_model, penalty):
    prompt = list(range(60, 200))
    job = {"prompt": prompt, "max_tokens": 80, "ignore_eos": True}
    executor = Executor(tiny_model)
    reply = token_ids(executor.reply(job | penalty))
    assert reply != token_ids(executor.reply(job))
    rows = logits_alone(tiny_model, prompt + reply)[len(prompt) - 1 :]
    factor = penalty.get("repetition_penalty", 1)
    for position, token in enumerate(reply):
        logits = rows[position]
        for used in {*prompt, *reply[:position]}:
            logits[used] *= factor if logits[used] < 0 else 1 / factor
        for used, count in Counter(reply[:position]).items():
            logits[used] -= penalty.get("presence_penalty", 0)
            logits[used] -= count * penalty.get("frequency_penalty", 0)
        logits[ENDS] = -np.inf
        assert logits[token] > logits.max() - 0.05


def test_sampled_tokens_follow_the_models_distribution(tiny_model):
    prompt, draws = [70, 71, 72], 1000
    (outcome,) = Executor(tiny_model, parallel=64).run(
        [{"prompt": prompt}], n=draws, max_tokens=1, temperature=0.8
    )
    counts = Counter(token_ids(reply)[0] for reply in outcome.replies)
    weights = np.exp(logits_alone(tiny_model, prompt)[-1] / 0.8)
    for token, share in enumerate(weights / weights.sum()):
        assert abs(counts[token] - draws * share) < 4 * (draws * share) ** 0.5 + 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop_token_ids": [ID(b"c")]}, ("ab", "stop", "end_token", 3)),
        ({"stop_token_ids": [ID(b"c")], "ignore_eos": True}, ("ab", "stop", "end_token", 3)),
        ({"max_completion_tokens": 2, "max_tokens": 9}, ("ab", "length", "max_tokens", 2)),
        ({"min_tokens": 3}, ("abc", "stop", "end_token", 4)),
        ({"min_tokens": 4, "logit_bias": {ID(b"a"): 1}}, ("abcabc", "stop", "end_token", 7)),
        ({"min_tokens": 2, "stop": "b"}, ("abc", "stop", "end_token", 4)),
        ({"min_tokens": 2, "stop": "bc"}, ("a", "stop", "stop_string", 3)),
        ({"max_tokens": 0}, ("", "length", "max_tokens", 0)),
        ({"echo": True, "stop": "G"}, ("Goabc", "stop", "end_token", 4)),
        ({"echo": True, "prompt": [TURN, ID(b"x")]}, ("<|im_start|>xabc", "stop", "end_token", 4)),
    ],
    ids=str,
)
def test_how_a_reply_ends(abc, fields, expected):
    assert summary(Executor(abc).reply({"prompt": "Go", **fields})) == expected


def test_the_guard_ends_a_loop_at_the_same_token_after_a_resume_and_only_if_asked(abc):
    job = {"prompt": "Go", "ignore_eos": True, "logit_bias": {ID(b"a"): 1}, "max_tokens": 300}
    executor = Executor(abc)
    assert executor.reply(job).stop_cause == "max_tokens"
    outcome, _ = run_interrupted(executor, assignment(job, repetition_guard=True), 100)
    assert summary(outcome.replies[0])[1:] == ("length", "repetition", 256)


def test_token_ids_outside_the_vocabulary_fail_alone(abc):
    requests = [{"prompt": [5, 260]}, {"prompt": "a", "stop_token_ids": [999]}, {"prompt": [5]}]
    prompt, stop, good = Executor(abc).run(requests)
    assert prompt.error.message == "prompt: token 260 is outside the vocabulary of 260"
    assert stop.error.message.startswith("stop_token_ids: token 999")
    assert (good.replies[0].text, good.prompt_tokens) == ("abc", 1)
