"""Write results in OpenAI's batch output format."""

import json
import re
from typing import Any

from batchmill.result import Choice, Result

# JSON lets these stand unescaped, but terminals obey them and some readers split lines at them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def output_line(result: Result) -> bytes:
    response = None
    if result.status == "succeeded":
        response = {"status_code": 200, "request_id": result.job_id, "body": _body(result)}
    return json_line(
        {
            "id": result.job_id,
            "custom_id": result.custom_id,
            "response": response,
            "error": result.error and result.error.model_dump(),
        }
    )


def json_line(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


def _body(result: Result) -> dict[str, Any]:
    chat, usage = result.endpoint == "chat", result.usage
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{result.job_id}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(result.finished_at.timestamp()),
        "model": result.model,
        "system_fingerprint": result.model_fingerprint,
        "choices": [_choice(choice, chat) for choice in result.choices],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
    }


def _choice(choice: Choice, chat: bool) -> dict[str, Any]:
    message = {"role": "assistant", "content": choice.text}
    if choice.reasoning is not None:
        message["reasoning_content"] = choice.reasoning
    return {
        "index": choice.index,
        **({"message": message} if chat else {"text": choice.text}),
        "logprobs": choice.logprobs,
        "finish_reason": choice.finish_reason,
    }
