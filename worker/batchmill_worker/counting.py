"""Prompt token counts from the vocabulary alone, by the code that builds a job's prompt."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from batchmill.errors import InputError, ModelError
from batchmill.request import RequestLike, parse_each
from batchmill_worker.executor.errors import JobError, SetupError

if TYPE_CHECKING:
    from batchmill_worker.executor.prompt.builder import PromptBuilder


def count_tokens(
    requests: Iterable[RequestLike],
    *,
    model: str | os.PathLike[str],
    chat_template: str | None = None,
) -> list[int]:
    """The `prompt_tokens` that each request would have.

    `model` is what `--model` takes. `chat_template` is Jinja source, in place of the model's.
    """
    with open_prompt_builder(os.fspath(model), chat_template) as prompts:
        counts: list[int] = []
        try:
            parse_each(
                requests, lambda request, _: counts.append(len(prompts.build(request).tokens))
            )
        except JobError as error:
            raise InputError(f"request {len(counts)}: {error}") from None
        return counts


@contextmanager
def open_prompt_builder(model: str, chat_template: str | None = None) -> Iterator[PromptBuilder]:
    # Imported here, so that a worker's own process never loads llama.cpp, nor CUDA with it.
    from batchmill_worker.executor.llama.bindings import Model
    from batchmill_worker.executor.prompt.builder import PromptBuilder
    from batchmill_worker.models import resolve_model

    path = resolve_model(model).path
    try:
        loaded = Model(path, vocabulary_only=True)
    except SetupError as error:
        raise ModelError(f"{path}: {error}") from None
    try:
        yield PromptBuilder(loaded.vocabulary, chat_template or loaded.chat_template)
    finally:
        loaded.close()
