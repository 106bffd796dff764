"""Decides which kind of model `--model` names, and gets its GGUF file."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from batchmill.errors import ModelError
from batchmill_worker.models import gguf_files
from batchmill_worker.models.fingerprint import fingerprint
from batchmill_worker.models.source import Source

log = logging.getLogger(__name__)

_REPOSITORY = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w./-]+))?", re.ASCII)
_FORMS = "give a GGUF file, a safetensors folder, org/repo or org/repo:QUANT"


@dataclass(frozen=True)
class ModelFile:
    parts: tuple[Path, ...]
    fingerprint: str

    @property
    def path(self) -> Path:
        """A GGUF file, or the first part of a split one."""
        return self.parts[0]


def resolve_model(spec: str) -> ModelFile:
    """Find, download or convert the model that `spec` names. Raises `ModelError`."""
    try:
        parts = gguf_files.checked_parts(_locate(spec))
        return ModelFile(tuple(parts), fingerprint(parts))
    except OSError as error:
        raise ModelError(f"cannot use {error.filename or spec}: {error.strerror}") from error


def _locate(spec: str) -> Path:
    # A URL may hold a password, so it is not repeated.
    if "://" in spec:
        raise ModelError(f"a model cannot be a URL; {_FORMS}")
    if not spec or not spec.isprintable():
        raise ModelError(f"{spec!r} is not a model; {_FORMS}")

    # Not resolved: the parts of a split file lie beside a link, not beside its target.
    path = Path(os.path.expanduser(spec)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)
    if path.is_dir():
        return _from_folder(path)
    if path.exists():
        return path
    if spec.startswith((".", "/", "~")) or spec.lower().endswith((".gguf", ".safetensors")):
        raise ModelError(f"model {path} does not exist; check the path")
    if repository := _REPOSITORY.fullmatch(spec):
        return _from_hub(repository["id"], repository["quant"])
    raise ModelError(f"model {spec!r} is neither an existing path nor a repository; {_FORMS}")


def _from_folder(folder: Path) -> Path:
    source = Source.of_folder(str(folder), folder, "*")
    if "config.json" not in source.files:
        raise ModelError(f"folder {folder} has no config.json; {_FORMS}")
    return _converted(source)


def _from_hub(repository: str, quant: str | None) -> Path:
    from batchmill_worker.models import hub  # Slow to import, and a GGUF path does without.

    try:
        return _from_repository(hub.latest_revision(repository), quant)
    except hub.HubError as failure:
        problems = []
        for revision in hub.cached_revisions(repository):
            try:
                path = _from_repository(revision, quant)
            except ModelError as problem:
                problems.append(problem)
            else:
                log.warning("Using the cached copy of %s: %s", repository, failure)
                return path
        in_cache = f"in the local cache, {problems[0]}" if problems else "it is not cached"
        raise ModelError(f"{failure} ({in_cache})") from None


def _from_repository(source: Source, quant: str | None) -> Path:
    if names := gguf_files.choose(source, quant):
        paths = [source.fetch(name) for name in names]
        return paths[0]
    if "config.json" not in source.files:
        raise ModelError(f"{source.name} has no GGUF model and no config.json; check the name")
    if quant:
        raise ModelError(f"{source.name} has no GGUF model; leave out ':{quant}' to convert it")
    return _converted(source)


def _converted(source: Source) -> Path:
    from batchmill_worker.models.convert import convert  # Slow to import, as above.

    return convert(source)
