"""One turn of a chat."""

from collections.abc import Mapping
from typing import Literal

from pydantic import field_validator, model_validator

from batchmill.request.values import Idle, Part, Text, without_idle

# What a reply from OpenAI carries along when it is pasted into the next request.
_IDLE: Idle = {
    "refusal": (),
    "audio": (),
    "function_call": (),
    "tool_calls": ([],),
    "tool_call_id": (),
    "annotations": None,
}


class Message(Part):
    """One turn of a chat. `content` may be given as a list of text parts."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Text
    name: Text | None = None
    reasoning_content: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _leave_out_idle_fields(cls, fields: object) -> object:
        if isinstance(fields, Mapping) and "reasoning" in fields:  # vLLM's other name for it
            fields = dict(fields)
            thought = fields.pop("reasoning")
            fields["reasoning_content"] = fields.get("reasoning_content") or thought
        return without_idle(fields, _IDLE)

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        """With a newline between them, as vLLM and llama-server do."""
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


def _text_of(part: object) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise ValueError('each part must be like {"type": "text", "text": "..."}')
    if (kind := part.get("type")) not in ("text", "input_text", "output_text"):
        raise ValueError(f"has a part of type {kind!r:.40}; only `text` parts are supported")
    if not isinstance(text := part.get("text"), str):
        raise ValueError("has a text part with no `text`")
    return text
