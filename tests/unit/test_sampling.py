import math
from collections import Counter

import numpy as np
import pytest

from batchmill import Request
from batchmill_worker.executor import sampling
from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.sampling import Sampler, uniform

LOGITS = np.random.default_rng(1).normal(0, 2.5, 700).astype(np.float32)


def sampler(seed=0, banned=(), **fields):
    own = Sampler.of(Request(prompt="-", **fields), banned, seed)

    def choose(logits, position):
        own.bias(logits)
        return own.sample(logits, position)

    return choose


def expected_distribution(temperature=1, top_k=0, top_p=1, min_p=0, logit_bias=None):
    scores = [float(x) + (logit_bias or {}).get(token, 0) for token, x in enumerate(LOGITS)]
    ranked = sorted(((math.exp(s / temperature), t) for t, s in enumerate(scores)), reverse=True)
    ranked = ranked[: top_k or None]
    total, mass, kept = sum(weight for weight, _ in ranked), 0, {}
    for weight, token in ranked:
        if mass < top_p and weight >= min_p * ranked[0][0]:
            kept[token] = weight
        mass += weight / total
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2, "top_k": 5},
        {"top_k": 400},
        {"top_p": 0.7},
        {"temperature": 3, "top_p": 0.95},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
        {"logit_bias": {3: 8, int(LOGITS.argmax()): -100}, "top_k": 10},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_the_fields_define(fields, monkeypatch):
    # An even grid in place of random numbers gives each share to within one draw.
    draws = 2000
    monkeypatch.setattr(sampling, "uniform", lambda _, position: (position + 0.5) / draws)
    choose = sampler(**fields)
    counts = Counter(choose(LOGITS.copy(), position) for position in range(draws))
    expected = expected_distribution(**fields)
    assert counts.keys() <= expected.keys()
    assert all(abs(counts[token] - share * draws) <= 1.01 for token, share in expected.items())


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_settings_give_the_top_token(fields):
    choose = sampler(**fields)
    assert {choose(LOGITS.copy(), n) for n in range(20)} == {LOGITS.argmax()}


@pytest.mark.parametrize("fraction", [0, math.nextafter(1, 0)])
@pytest.mark.parametrize("fields", [{}, {"top_k": 600}, {"top_p": 0.999}], ids=str)
def test_a_banned_token_is_never_drawn_even_with_a_bias(fraction, fields, monkeypatch):
    monkeypatch.setattr(sampling, "uniform", lambda *_: fraction)
    banned = [*range(300), *range(500, 700)]
    choose = sampler(banned=banned, logit_bias={0: 100}, **fields)
    assert 300 <= choose(LOGITS.copy(), 0) < 500


def test_randomness_depends_on_seed_and_position_alone():
    forwards = [sampler(7)(LOGITS.copy(), n) for n in range(30)]
    one = sampler(7)
    assert [one(LOGITS.copy(), n) for n in reversed(range(30))] == forwards[::-1]
    assert [sampler(8)(LOGITS.copy(), n) for n in range(30)] != forwards


def test_random_numbers_are_even_and_unrelated_between_neighbouring_seeds():
    first, second = (np.array([uniform(seed, n) for n in range(10_000)]) for seed in (1, 2))
    assert np.histogram(first, 10, (0, 1))[0] == pytest.approx([1000] * 10, abs=120)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04
    assert abs(np.corrcoef(first[1:], second[:-1])[0, 1]) < 0.04


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_no_numbers_fail_the_job(bad):
    logits = LOGITS.copy()
    logits[5] = bad
    with pytest.raises(JobError, match="logits at token 3"):
        sampler()(logits, 2)
