"""A job that kills its workers fails, and no other does."""

import random
from collections import Counter

import pytest

from batchmill import JobFailedError
from batchmill.store.queue import claims, leases, outcomes
from batchmill.store.queue.retry_budget import LAST_TRY_STRIKES, MAX_STRIKES, SUSPECT_STRIKES
from batchmill.store.read import progress, results
from tests.support.stores import add_batch, checkpoint, query, success, worker

DOOMED = worker("doomed", lease_seconds=-1)


def lose_a_worker(database, limit=9):
    jobs = claims.claim(database, DOOMED, limit)
    leases.revoke(database)
    return jobs


def strikes(url):
    return [row["strikes"] for row in query(url, "SELECT strikes FROM jobs ORDER BY id")]


def set_strikes(url, batch_id, count, first):
    ids = ", ".join(f"'job_{batch_id.removeprefix('batch_')}_{n:09d}'" for n in range(first))
    query(url, f"UPDATE jobs SET strikes = {count} WHERE id IN ({ids})")


def test_only_workers_lost_without_progress_spend_the_budget(client, database):
    job = client.enqueue("x", model="m")
    for round_ in range(2 * MAX_STRIKES):
        claims.claim(database, worker(), 1)
        leases.give_up(database, worker())
        (attempt,) = claims.claim(database, DOOMED, 1)
        outcomes.record(database, checkpoints=[checkpoint(attempt, round_, "x")])
        leases.revoke(database)
    for _ in range(MAX_STRIKES):
        assert lose_a_worker(database)
    stream = job.stream(timeout=0)
    assert next(stream) == "x" * 10
    with pytest.raises(JobFailedError) as raised:
        next(stream)
    assert (raised.value.result.error.code, raised.value.result.attempts) == ("worker_lost", 25)


def test_a_checkpoint_restores_the_whole_budget_and_a_heartbeat_none_of_it(database, database_url):
    add_batch(database, ["x"])
    for _ in range(2):
        (job,) = claims.claim(database, DOOMED, 1)
        leases.renew(database, DOOMED, {job.key}, generating=())
        leases.revoke(database)
    assert strikes(database_url) == [2]
    (job,) = claims.claim(database, worker(), 1)
    outcomes.record(database, checkpoints=[checkpoint(job, 0, "x")])
    assert strikes(database_url) == [0]


def test_the_last_strike_counts_only_for_a_job_that_was_alone(database, database_url):
    batch_id = add_batch(database, ["x", "x"])
    claims.claim(database, DOOMED, 2)
    set_strikes(database_url, batch_id, LAST_TRY_STRIKES, first=1)
    leases.revoke(database)
    assert strikes(database_url) == [LAST_TRY_STRIKES, 1]
    (alone,) = claims.claim(database, DOOMED, 9)
    assert alone.runs_alone
    assert claims.claim(database, DOOMED, 9) == []
    leases.revoke(database)
    assert results.of_job(database, alone.job_id).error.code == "worker_lost"


def test_a_worker_that_leaves_after_a_crash_blames_only_the_suspects(database, database_url):
    add_batch(database, ["x"] * 4)
    a, b, c, _ = claims.claim(database, worker(), 4)
    outcomes.record(database, handed_back=[a.key, b.key], crashed=[a.key])
    leases.give_up(database, worker(), blamed={c.key})
    assert strikes(database_url) == [1, 0, 1, 0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_jobs_that_kill_every_worker_fail_within_the_budget_and_take_no_other(database, seed):
    pick = random.Random(seed)
    batch_id = add_batch(database, ["x"] * 16)
    guilty = {f"job_{batch_id.removeprefix('batch_')}_{n:09d}" for n in pick.sample(range(16), 4)}
    deaths = Counter()
    while jobs := [job for _ in range(2) for job in claims.claim(database, DOOMED, 3)]:
        if jobs[-1].runs_alone:
            # A worker hands its other jobs back before it starts such a one.
            outcomes.record(database, handed_back=[job.key for job in jobs[:-1]])
            del jobs[:-1]
        if culprits := guilty.intersection(job.job_id for job in jobs):
            deaths.update(culprits)
            leases.revoke(database)
        else:
            outcomes.record(database, [success(job) for job in jobs])
    assert progress.of_batch(database, batch_id).succeeded == 12
    assert {results.of_job(database, job_id).error.code for job_id in guilty} == {"worker_lost"}
    assert deaths == dict.fromkeys(guilty, MAX_STRIKES)


@pytest.mark.parametrize("has_peer", [False, True])
def test_suspects_at_the_head_of_the_queue_hide_no_healthy_job(database, database_url, has_peer):
    if has_peer:
        leases.renew(database, worker("peer", parallel=0, capacity=0))
    set_strikes(database_url, add_batch(database, ["x" * 999] * 9), SUSPECT_STRIKES, first=5)
    first, second = (claims.claim(database, worker(), 2) for _ in range(2))
    assert [job.job_id[-1] for job in first + second] == ["0", "5", "6", "7"]


@pytest.mark.parametrize("obstacle", ["strikes = 3", "deadline = '2001-01-01'"])
def test_a_batch_with_nothing_to_give_hides_no_batch_behind_it(database, database_url, obstacle):
    for _ in range(3):
        add_batch(database, ["x"] * 3, priority=1)
    query(database_url, f"UPDATE jobs SET {obstacle}")
    claims.claim(database, worker(), 1)
    healthy = add_batch(database, ["y"] * 2)
    assert len(claims.claim(database, worker(), 2)) == 2
    assert progress.of_batch(database, healthy).running == 2
