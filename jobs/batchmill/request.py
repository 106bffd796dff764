"""What a job asks for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from batchmill.errors import InputError
from batchmill.names import check_name

MAX_REQUEST_BYTES = 32 * 2**20
MAX_METADATA_DEPTH = 32
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_CUSTOM_ID_LENGTH = 1024


def _storable(text: str) -> str:
    """PostgreSQL can hold neither NUL nor a lone surrogate, so no database is given one."""
    if "\0" in text:
        raise ValueError(f"holds a NUL at character {text.index(chr(0)) + 1}; remove it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"holds half a surrogate pair at character {error.start + 1}; remove it"
        ) from None
    return text


def _storable_json(value: JsonValue, depth: int = 1) -> JsonValue:
    if isinstance(value, str):
        _storable(value)
    elif isinstance(value, dict | list):
        if depth > MAX_METADATA_DEPTH:
            raise ValueError(f"is nested deeper than {MAX_METADATA_DEPTH} levels")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _storable_json(item, depth + 1)
    return value


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


_Text = Annotated[str, AfterValidator(_storable)]
_Int = Annotated[int, BeforeValidator(_not_bool)]
_Float = Annotated[float, BeforeValidator(_not_bool)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), AfterValidator(_storable)]
_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Bias = Annotated[float, Field(ge=-100, le=100), BeforeValidator(_not_bool)]


class Message(BaseModel):
    """One turn of a chat."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    role: Literal["system", "user", "assistant"]
    content: _Text


class Request(BaseModel):
    """One generation: chat `messages` or a raw `prompt`. `None` leaves a field unset."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    messages: list[Message] | None = Field(None, min_length=1)
    prompt: _Text | None = None
    model: str | None = None
    max_tokens: _Int | None = Field(None, ge=1)
    temperature: _Float | None = Field(None, ge=0, le=100)
    top_p: _Float | None = Field(None, ge=0, le=1)
    top_k: _Int | None = Field(None, ge=-1)
    min_p: _Float | None = Field(None, ge=0, le=1)
    seed: _Int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[_Stop] | None = Field(None, max_length=MAX_STOPS)
    logit_bias: dict[_TokenId, _Bias] | None = None
    ignore_eos: StrictBool | None = None
    custom_id: _Text | None = Field(None, max_length=MAX_CUSTOM_ID_LENGTH)
    metadata: Annotated[dict[str, JsonValue], AfterValidator(_storable_json)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("custom_id", mode="before")
    @classmethod
    def _a_number_serves_as_id(cls, value: object) -> object:
        return str(value) if type(value) is int else value

    @field_validator("model")
    @classmethod
    def _model_is_a_name(cls, value: str | None) -> str | None:
        return value if value is None else check_name("the name", value)

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if self.messages is None and self.prompt is None:
            raise ValueError("needs `messages` or `prompt`")
        if self.messages is not None and self.prompt is not None:
            raise ValueError("has both `messages` and `prompt`; keep one")
        if self.prompt == "":
            raise ValueError("prompt: is empty")
        return self


RequestLike = str | Mapping[str, Any] | Request
AttemptKey = tuple[str, int]
"""A job's id and the number of one attempt at it."""


@dataclass(frozen=True, slots=True)
class Assignment:
    """One attempt at a job, as a worker claims it and hands it to its executor."""

    job_id: str
    attempt: int
    body: str
    """The request as JSON."""
    seed: int
    priority: int = 0
    created_at: datetime | None = None
    """The date that a chat template sees, so that a resumed job has the same prompt."""
    token_ids: bytes = b""
    """What earlier attempts have generated."""

    @property
    def key(self) -> "AttemptKey":
        return self.job_id, self.attempt


def parse_request(
    source: RequestLike, *, model: str | None = None, defaults: Mapping[str, Any] | None = None
) -> Request:
    """Validate `source`. `model` overrides its model; `defaults` fill what it leaves unset."""
    fields: dict[str, Any]
    if isinstance(source, str):
        fields = {"messages": [{"role": "user", "content": source}]}
    elif isinstance(source, Request | Mapping):
        fields = dict(source)
    else:
        raise InputError(f"must be a string, a dict or a Request, not {type(source).__name__}")
    for name, value in (defaults or {}).items():
        if fields.get(name) is None:
            fields[name] = value
    if model is not None:
        fields["model"] = model
    try:
        return Request.model_validate(fields)
    except ValidationError as error:
        # An unknown field often explains the other faults, as with `promt`.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(_describe(fault)) from None


def parse_each(
    sources: Iterable[RequestLike],
    accept: Callable[[Request, str], None],
    *,
    model: str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Call `accept(request, "request N")` for each. An `InputError` is told which one it was."""
    if isinstance(sources, str | bytes | Mapping | Request):
        raise InputError(f"expected an iterable of requests, not one {type(sources).__name__}")
    for index, source in enumerate(sources):
        origin = f"request {index}"
        try:
            accept(parse_request(source, model=model, defaults=defaults), origin)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None


def check_defaults(defaults: Mapping[str, Any]) -> None:
    """Refuse bad request defaults once, before a row takes the blame for them."""
    for name in ("messages", "prompt", "custom_id"):
        if name in defaults:
            raise InputError(f"{name}: belongs to each request, not to the whole batch")
    parse_request("", defaults=defaults)


def _describe(fault: ErrorDetails) -> str:
    """One line that names the field and never repeats its value, which may be huge."""
    location = fault["loc"][:1] if fault["loc"][:1] == ("metadata",) else fault["loc"]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in location)
    path = path.removeprefix(".").replace(".[key]", "")
    if fault["type"] == "extra_forbidden":
        known = Request.model_fields if len(location) == 1 else Message.model_fields
        nearest = get_close_matches(str(location[-1]).strip().lower(), known, n=1, cutoff=0.7)
        hint = f"did you mean `{nearest[0]}`?" if nearest else "data of your own goes in `metadata`"
        return f"{path}: is not a supported field; {hint}"
    if fault["type"].startswith("recursion"):
        return f"{path}: is nested deeper than {MAX_METADATA_DEPTH} levels"
    message = fault["msg"].removeprefix("Value error, ")
    message = message[:1].lower() + message[1:]
    return f"{path}: {message}" if path else message
