"""A model's chat template, run in Jinja's sandbox with the names that transformers provides."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill_worker.executor.errors import JobError


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and means nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """A missing or broken template fails chat jobs only: raw prompts do not need one."""

    def __init__(self, source: str | None, bos_token: str, eos_token: str) -> None:
        self._source = source
        self._tokens = {"bos_token": bos_token, "eos_token": eos_token}

    def render(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        open_reply: bool = True,
        date: datetime | None = None,
    ) -> str:
        if self._source is None:
            raise JobError(
                "no_chat_template",
                "the model has no chat template; send a raw `prompt` (--raw), or use a chat model",
            )
        try:
            return self._compiled.render(
                messages=messages,
                add_generation_prompt=open_reply,
                tools=None,
                documents=None,
                strftime_now=(date or datetime.now(UTC)).strftime,
                **self._tokens,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise JobError("template_error", f"the chat template failed: {error!s:.500}") from None

    @cached_property
    def _compiled(self) -> Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        return environment.from_string(self._source or "")
