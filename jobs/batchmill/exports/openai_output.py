"""Write results in OpenAI's batch output format."""

import re
from typing import Any

from pydantic_core import from_json, to_json

from batchmill.record import Record, Records, exact_texts, in_utc

# JSON lets these stand unescaped, but terminals obey them and some readers split lines at them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def output_line(records: Records) -> bytes:
    job, response = records[0], None
    if job.status == "succeeded":
        response = {"status_code": 200, "request_id": job.id, "body": _body(records)}
    error = job.error_code and {"code": job.error_code, "message": job.error}
    return json_line(
        {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
    )


def json_line(value: object) -> bytes:
    data = to_json(value, inf_nan_mode="null")
    if not data.isascii() or b"\x7f" in data:
        data = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", data.decode()).encode()
    return data + b"\n"


def _body(records: Records) -> dict[str, Any]:
    job, completion, reasoning = records[0], 0, 0
    for record in records:
        completion += record.completion_tokens
        reasoning += record.reasoning_tokens
    chat = job.endpoint == "chat"
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{job.id}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(in_utc(job.finished_at).timestamp()),
        "model": job.model,
        "system_fingerprint": job.model_fingerprint,
        "choices": [_choice(record, chat) for record in records],
        "usage": {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": job.prompt_tokens + completion,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        },
    }


def _choice(record: Record, chat: bool) -> dict[str, Any]:
    text, reasoning = exact_texts(record)
    message = {"role": "assistant", "content": text}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    return {
        "index": record.choice_index,
        **({"message": message} if chat else {"text": text}),
        "logprobs": record.logprobs and from_json(record.logprobs),
        "finish_reason": record.finish_reason,
        **({"probabilities": from_json(record.probabilities)} if record.probabilities else {}),
    }
