"""Read requests from JSONL: OpenAI's batch lines, or plain rows with `prompt` or `messages`."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchmill.errors import InputError
from batchmill.request import MAX_REQUEST_BYTES, Request, UnknownFieldError, parse_request

_INPUT_OF_URL = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_ENVELOPE = ("custom_id", "method", "url", "body", "metadata")


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    model: str | None = None
    """Overrides the model that a line names."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    raw: bool = False
    """Whether a plain row's `prompt` is a raw prompt rather than one user message."""
    dropped: Collection[str] = ()
    """The fields to leave out of each request and message."""

    def read(self, accept: Callable[[Request, str], None]) -> None:
        """Call `accept(request, "line N")` for each request.

        An `InputError`, from a line or from `accept`, is given its file and line.
        """
        count = 0
        for number, line in self._lines():
            count += 1
            try:
                row = _parse_line(line)
                unnamed = "" if "custom_id" in line else ", whose id is its row number"
                accept(self._request(row, count), f"line {number}{unnamed}")
            except InputError as error:
                raise InputError(f"{self.path}, line {number}: {error}") from None
        if not count:
            raise InputError(f"{self.path}: has no requests")

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            # Bytes that are not UTF-8 pass as surrogates, so that their line can be named.
            with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                lines = iter(lambda: file.readline(MAX_REQUEST_BYTES + 1), "")
                for number, line in enumerate(lines, 1):
                    if not line.isspace():
                        yield number, line
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from None

    def _request(self, row: dict[str, Any], row_number: int) -> Request:
        is_plain = "body" not in row and ("url" not in row or "prompt" in row or "messages" in row)
        fields = row if is_plain else _open_envelope(row)
        defaults = {**self.defaults, "custom_id": str(row_number)}
        if self.dropped:
            fields = self._without_dropped(fields)
        prompt = fields.get("prompt")
        text = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        # Any other prompt is token ids, or is left for its own error.
        if (
            is_plain
            and not self.raw
            and isinstance(text, str)
            and text
            and fields.get("messages") is None
        ):
            fields = {**fields, "prompt": None, "messages": [{"role": "user", "content": text}]}
        try:
            return parse_request(fields, model=self.model, defaults=defaults)
        except UnknownFieldError as error:
            raise InputError(f"{error} (--drop-field {error.name:.60} leaves it out)") from None
        except InputError as error:
            if fields.get("prompt") is not prompt:
                raise InputError(str(error).replace("messages[0].content", "prompt")) from None
            raise

    def _without_dropped(self, fields: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in fields.items() if name not in self.dropped}
        if isinstance(messages := kept.get("messages"), list):
            kept["messages"] = [
                {name: value for name, value in message.items() if name not in self.dropped}
                if isinstance(message, dict)
                else message
                for message in messages
            ]
        return kept


def _parse_line(line: str) -> dict[str, Any]:
    try:
        if len(line.encode()) > MAX_REQUEST_BYTES:
            raise InputError(f"is longer than the limit of {MAX_REQUEST_BYTES:,} bytes")
        row = _decoder.decode(line)
    except UnicodeEncodeError:
        raise InputError("is not UTF-8 text; save the file as UTF-8, uncompressed") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1}); "
            "each line must be one whole JSON object, with no array around them"
        ) from None
    except RecursionError:
        raise InputError("is nested too deeply") from None
    except ValueError as error:
        raise InputError(str(error).partition(";")[0]) from None
    if not isinstance(row, dict):
        raise InputError("is not a JSON object; each line must be one, with no array around them")
    return row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise InputError(f"{name:.60}: is given twice")
        fields[name] = value
    return fields


_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _open_envelope(line: dict[str, Any]) -> dict[str, Any]:
    """The request fields of one line of OpenAI's batch format."""
    for name in line:
        if name not in _ENVELOPE:
            raise InputError(f"{name:.60}: does not belong beside `body`; request fields go in it")
    body, url = line.get("body"), line.get("url")
    if line.get("method") not in (None, "POST"):
        raise InputError("method: must be POST")
    if not isinstance(body, dict):
        raise InputError("body: must be a JSON object")
    if url is not None:
        if not isinstance(url, str) or url not in _INPUT_OF_URL:
            raise InputError(f"url: must be {' or '.join(_INPUT_OF_URL)}")
        if body.get(_INPUT_OF_URL[url]) is None:
            raise InputError(f"body: needs `{_INPUT_OF_URL[url]}` for {url}")
    for name in ("custom_id", "metadata"):
        if line.get(name) is not None:
            if body.get(name) is not None:
                raise InputError(f"{name}: is given both beside `body` and in it")
            body[name] = line[name]
    return body
