"""A job that goes on from its checkpoints, on real llama.cpp."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from batchmill.attempt import Assignment
from batchmill.request import parse_request
from tests.support.executors import Executor, run_interrupted, summary
from tests.support.tiny_models import Vocab, write_random_model, write_scripted_model


def assignment(**fields):
    return Assignment("job", 1, parse_request({"prompt": "Go", **fields}).model_dump_json(), 3)


def test_the_random_stream_continues_and_each_token_is_generated_once(tmp_path):
    # With no layer, logits cannot vary with the batch's shape: only the randomness decides.
    executor = Executor(write_scripted_model(tmp_path / "m.gguf", [b"a"]), prefix_reuse=False)
    job = assignment(temperature=50, max_tokens=90, ignore_eos=True)
    whole, _ = run_interrupted(executor, job, 1000)
    resumed, checkpoints = run_interrupted(executor, job, 7)
    assert resumed == whole
    assert len(set(whole.replies[0].text)) > 20
    assert executor.engine.generated_tokens == 2 * 90
    assert [checkpoint.token_start for checkpoint in checkpoints] == list(range(0, 84, 7))


@pytest.mark.parametrize("stop", [None, "END", "ENx"])
def test_checkpointed_text_is_always_a_prefix_of_the_final_text(tmp_path, stop):
    script = [b"a", *(bytes([byte]) for byte in "😀".encode()), b"E", b"N", b"D", b"z"]
    executor = Executor(write_scripted_model(tmp_path / "m.gguf", script))
    outcome, checkpoints = run_interrupted(executor, assignment(temperature=0, stop=stop), 1)
    text = ""
    for checkpoint in checkpoints:
        assert checkpoint.text_start == len(text)
        text += checkpoint.stretch.text
    assert text == outcome.replies[0].text == ("a😀" if stop == "END" else "a😀ENDz")


def test_a_worker_with_a_smaller_context_ends_the_job_and_keeps_all_its_text(tiny_model):
    job = assignment(max_tokens=100, ignore_eos=True, logit_bias={101: 100})
    _, (checkpoint,) = run_interrupted(Executor(tiny_model, drafts=False), job, 60)
    job = job.after([checkpoint])
    outcome, _ = run_interrupted(Executor(tiny_model, context=30), job, 1)
    assert summary(outcome.replies[0]) == ("a" * 60, "length", "context", 60)


def test_a_template_sees_the_day_of_the_submit_however_late_the_job_resumes(tmp_path):
    executor = Executor(
        write_random_model(tmp_path / "m.gguf", template="{{ strftime_now('%Y') }}")
    )
    job = replace(
        assignment(prompt=None, messages=[{"role": "user", "content": ""}]),
        created_at=datetime(1999, 1, 1, tzinfo=UTC),
    )
    (prepared,) = executor.intake.prepare([job]).jobs
    assert list(prepared.prompt) == [Vocab().id(bytes([digit])) for digit in b"1999"]
