"""A line of OpenAI's batch input format."""

from typing import Any

from batchmill.errors import InputError

_INPUT_OF_URL = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_NAMES = ("custom_id", "method", "url", "body", "metadata")


def is_envelope(line: dict[str, Any]) -> bool:
    """A plain row may have columns called `body` or `url` too."""
    if "prompt" in line or "messages" in line:
        return False
    return isinstance(line.get("body"), dict) or str(line.get("url")).startswith("/v1/")


def open_envelope(line: dict[str, Any]) -> dict[str, Any]:
    """Its request's fields."""
    for name in line:
        if name not in _NAMES:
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
    beside = {name: line[name] for name in ("custom_id", "metadata") if line.get(name) is not None}
    for name in beside:
        if body.get(name) is not None:
            raise InputError(f"{name}: is given both beside `body` and in it")
    return body | beside
