from batchmill_worker.executor.intake_queue import IntakeQueue
from tests.support.loops import assignments


def test_a_job_can_be_removed_before_or_while_it_is_prepared():
    queue = IntakeQueue()
    queue.add(jobs := assignments(*"abc"))
    a, b, c = (job.key for job in jobs)
    claim = queue.next_claim(lambda: None)
    assert next(claim).key == queue.preparing == a
    assert queue.remove([a, b, ("other", 1)]) == [a, b]
    assert [job.key for job in claim] == [c]
    assert (queue.preparing, queue.is_busy) == (None, True)
    assert (queue.remove([a, c]), queue.is_busy) == ([c], False)
