"""The names users give to models and batches."""

import os
from pathlib import Path

from batchmill.errors import InputError

MAX_NAME_LENGTH = 200


def check_name(what: str, name: str) -> str:
    """Names end up in queue names, logs and terminals, so they are short and printable."""
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise InputError(f"{what} must be printable text and not blank, but is {name!r:.60}")
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"{what} has {len(name)} characters; the limit is {MAX_NAME_LENGTH}")
    return name


def default_alias(model: str) -> str:
    """The name under which a `--model` value is served: a path's stem, else the value as typed."""
    path = Path(model)
    # os.path answers False where pathlib raises, as on a name too long for the file system.
    if path.suffix.lower() == ".gguf" or os.path.isfile(model):  # noqa: PTH113
        return path.stem
    if model and os.path.isdir(model):  # noqa: PTH112
        return Path(os.path.abspath(model)).name  # noqa: PTH100
    return model


def checked_alias(model: str, alias: str | None = None) -> str:
    return check_name("the model's name", default_alias(model) if alias is None else alias)
