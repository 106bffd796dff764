import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchmill import InputError, Message, Request
from batchmill.request import MAX_REQUEST_BYTES, parse_request
from batchmill.store.sort_key import sort_key
from batchmill.store.spool import JobRow


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


def test_a_string_is_one_user_message():
    assert parse_request("Hi").messages == [Message(role="user", content="Hi")]


@pytest.mark.parametrize("max_tokens", [64_000, 1_000_000, 10**30])
def test_max_tokens_has_no_cap(max_tokens):
    row = JobRow.of(Request(prompt="x", model="m", max_tokens=max_tokens))
    assert Request.model_validate_json(row.body).max_tokens == max_tokens


def test_a_requests_own_values_beat_defaults_and_the_model_is_overridden():
    source = {"prompt": "x", "temperature": 0, "seed": None, "stop": [], "model": "gpt-4o"}
    request = parse_request(source, model="m", defaults={"temperature": 1, "seed": 3, "stop": "z"})
    assert (request.temperature, request.seed, request.stop, request.model) == (0, 3, [], "m")


def test_the_forms_that_real_files_use_are_accepted():
    request = parse_request(
        {"prompt": "x", "stop": "END", "custom_id": 7, "logit_bias": {"5": -100}, "top_k": 40.0}
    )
    assert (request.stop, request.custom_id) == (["END"], "7")
    assert (request.logit_bias, request.top_k) == ({5: -100}, 40)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "needs `messages` or `prompt`"),
        ({"prompt": ""}, "prompt: is empty"),
        ({"messages": [{"role": "user", "content": "x"}]}, "has both"),
        ({"prompt": None, "promt": "x"}, "promt: is not a supported field; did you mean `prompt`"),
        ({"answer": 4}, "answer: is not a supported field; data of your own goes in `metadata`"),
        ({"prompt": None, "messages": [{"role": "robot", "content": ""}]}, "messages[0].role: "),
        ({"prompt": None, "messages": []}, "messages: "),
        ({"max_tokens": 0}, "max_tokens: input should be greater than or equal to 1"),
        ({"max_tokens": True}, "max_tokens: must be a number"),
        ({"temperature": float("nan")}, "temperature: "),
        ({"top_p": 1.5}, "top_p: "),
        ({"seed": 2**63}, "seed: "),
        ({"stop": [""]}, "stop[0]: "),
        ({"stop": ["x"] * 65}, "stop: "),
        ({"logit_bias": {"a": 1}}, "logit_bias.a: "),
        ({"logit_bias": {"1": 101}}, "logit_bias.1: "),
        ({"prompt": "a\0"}, "prompt: holds a NUL at character 2"),
        ({"prompt": "ab\ud83d"}, "prompt: holds half a surrogate pair at character 3"),
        ({"metadata": {"a": [{"\0": 1}]}}, "metadata: holds a NUL"),
        ({"metadata": {"a": float("inf")}}, "metadata: "),
        ({"metadata": nested(33)}, "metadata: is nested deeper than 32"),
        ({"metadata": nested(600)}, "metadata: is nested deeper than 32"),
        ({"model": "a\nb"}, "model: the name must be printable"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, message):
    with pytest.raises(InputError) as refusal:
        parse_request({"prompt": "x", **fields})
    assert str(refusal.value).startswith(message)


def test_a_request_past_the_size_limit_is_refused():
    with pytest.raises(InputError, match="the limit is 33,554,432"):
        JobRow.of(Request(prompt="x" * MAX_REQUEST_BYTES, model="m"))


TEXT = st.text(st.characters(), max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(list(Request.model_fields)) | TEXT, JSON, max_size=2))
def test_any_json_is_refused_in_words_or_reaches_the_worker_unchanged(fields):
    try:
        request = parse_request({"prompt": "x", **fields}, model="m")
    except InputError:
        return
    stored = Request.model_validate_json(JobRow.of(request).body)
    assert stored == request.model_copy(update={"custom_id": None, "metadata": None})


@pytest.mark.parametrize("seed", [None, -1])
def test_an_unset_seed_is_drawn_for_each_job(seed):
    request = Request(prompt="x", model="m", seed=seed)
    assert len({JobRow.of(request).seed for _ in range(5)}) == 5


def test_sort_keys_put_prompts_with_a_shared_prefix_side_by_side():
    prompts = [
        "intro " * 20 + f"{family} example " * 40 + f"question {number}"
        for number in range(10)
        for family in "ABCD"
    ]
    ordered = sorted(prompts, key=lambda prompt: sort_key(parse_request(prompt)))
    families = [prompt[120] for prompt in ordered]
    assert all(len(set(families[start : start + 10])) == 1 for start in range(0, 40, 10))
