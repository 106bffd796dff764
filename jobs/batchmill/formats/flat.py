"""Results as flat rows: the input's columns, then the reply's. One row for each choice."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json

from batchmill.layout import Layout
from batchmill.result import Choice, Result
from batchmill.store.results import Answered

_UNKNOWN_COLUMNS = {"custom_id": "string", "prompt": "string", "metadata": "string"}
_AFTER_PROPERTIES = {
    "finish_reason": "string",
    "prompt_tokens": "integer",
    "cached_tokens": "integer",
    "completion_tokens": "integer",
    "reasoning_tokens": "integer",
    "reasoning": "string",
    "stop_cause": "string",
    "choice_index": "integer",
    "status": "string",
    "error": "string",
    "job_id": "string",
}


class Column(NamedTuple):
    name: str
    kind: str


class FlatTable:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._inputs = _UNKNOWN_COLUMNS if layout.columns is None else layout.columns
        # Spreadsheets and databases take names that differ in letter case for one.
        self._taken = {name.casefold() for name in self._inputs}
        ours = {"text": "string", **_AFTER_PROPERTIES}
        ours |= {"logprobs": "json"} if layout.has_logprobs else {}
        text, *rest = self._named(ours, "reply_")
        properties = self._named(layout.properties, "parsed_")
        self.columns = [*map(Column._make, self._inputs.items()), text, *properties, *rest]

    def rows(self, answered: Iterable[Answered]) -> Iterator[list[Any]]:
        for cells, result in answered:
            if self.layout.columns is None:
                inputs = [result.custom_id, cells.get("prompt"), cells]
            else:
                inputs = list(map(cells.get, self._inputs))
            for choice in result.choices:
                yield inputs + self._reply(result, choice)
            if not result.choices:
                yield inputs + self._reply(result, None)

    def _named(self, kinds: dict[str, str], prefix: str) -> list[Column]:
        columns = []
        for name, kind in kinds.items():
            while name.casefold() in self._taken:
                name = prefix + name
            self._taken.add(name.casefold())
            columns.append(Column(name, kind))
        return columns

    def _reply(self, result: Result, choice: Choice | None) -> list[Any]:
        job = [result.status, result.error and result.error.message, result.job_id]
        logprobs = [choice and choice.logprobs] * self.layout.has_logprobs
        if choice is None:
            nothing = [None] * len(self.layout.properties)
            return [None, *nothing, None, 0, 0, 0, 0, None, None, 0, *job, *logprobs]
        # The prompt stands on one choice alone, so that a column's sum is the true total.
        usage = result.usage
        prompt = (
            (usage.prompt_tokens, usage.cached_tokens) if choice is result.choices[0] else (0, 0)
        )
        return [
            *(choice.text, *self._properties(choice), choice.finish_reason, *prompt),
            *(choice.completion_tokens, choice.reasoning_tokens, choice.reasoning),
            *(choice.stop_cause, choice.index, *job, *logprobs),
        ]

    def _properties(self, choice: Choice) -> list[Any]:
        if not self.layout.properties:
            return []
        parsed = _parsed(choice)
        return [_fitted(parsed.get(name), kind) for name, kind in self.layout.properties.items()]


def _parsed(choice: Choice) -> dict[str, Any]:
    if choice._schema_key is None or choice.finish_reason != "stop":
        return {}
    try:
        parsed = from_json(choice.text)
    except ValueError:  # too deep, or half a surrogate pair
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _fitted(value: Any, kind: str) -> Any:
    """`None` for a value that its column cannot hold, as a number past 64 bits. The text has it."""
    if kind.endswith("[]"):
        return [_fitted(item, kind[:-2]) for item in value] if isinstance(value, list) else None
    if kind == "integer":
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        return int(value) if is_whole and -(2**63) <= value < 2**63 else None
    if kind == "number":
        return value if type(value) in (int, float) and abs(value) < 1e308 else None
    if kind == "boolean":
        return value if type(value) is bool else None
    return None if kind == "null" or value in (math.inf, -math.inf) else value
