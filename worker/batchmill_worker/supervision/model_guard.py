"""Make sure that the weights which generate are the ones that the fingerprint names."""

from contextlib import suppress
from pathlib import Path

from batchmill.errors import ModelError
from batchmill_worker.models import ModelFile
from batchmill_worker.models.fingerprint import fingerprint

_Stamp = tuple[int, int, int]


class ModelGuard:
    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._stamps: list[_Stamp | None] = []

    def check_load(self) -> None:
        """After each load, which reads whatever is at the path by then."""
        self._stamps = self._stamp_files()
        with suppress(OSError):
            if fingerprint(list(self._model.parts)) == self._model.fingerprint:
                return
        raise ModelError(
            f"{self._model.path} has changed since this worker started; "
            "start it again to serve the new weights under their own fingerprint"
        )

    def check_in_use(self) -> None:
        """llama.cpp maps its files. It keeps one that is replaced, but sees one overwritten."""
        for then, now in zip(self._stamps, self._stamp_files(), strict=True):
            if then and now and now != then and now[0] == then[0]:
                self.check_load()
                return

    def _stamp_files(self) -> list[_Stamp | None]:
        return [_stamp(part) for part in self._model.parts]


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
