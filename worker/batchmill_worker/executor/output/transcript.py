"""A choice's tokens as text: thinking apart from answer, and in stretches for checkpoints."""

from collections.abc import Collection

from batchmill_worker.executor.output.reasoning import Splitter
from batchmill_worker.executor.output.text import TextStream


class Transcript:
    __slots__ = (
        "_pieces",
        "_saved_text",
        "_saved_thought",
        "_stream",
        "_text",
        "lead",
        "saved_characters",
        "splitter",
    )

    def __init__(
        self, pieces: list[bytes], stops: Collection[str], splitter: Splitter | None, echo: str
    ) -> None:
        self._pieces = pieces
        self._stream = TextStream(stops)
        self.splitter = splitter
        self.lead = 0
        """The bytes of the reply that came before its answer."""
        self._text = [echo]
        self._saved_text: list[str] = []
        self._saved_thought: list[str] = []
        self.saved_characters = 0

    @property
    def in_answer(self) -> bool:
        return self.splitter is None or self.splitter.phase == "answer"

    @property
    def stopped_by(self) -> str | None:
        return self._stream.stopped_by

    def push(self, token: int, *, may_stop: bool) -> None:
        piece = self._pieces[token]
        if self.splitter and self.splitter.phase != "answer":
            released = self.splitter.push(token)
            self.lead += len(piece) - len(released)
            piece = released
        self._text.append(self._stream.push(piece, may_stop=may_stop))

    def flush(self) -> int:
        """Release what was held back, and return how many characters that is."""
        before = self.splitter.unread() if self.splitter else 0
        piece = b"" if self.splitter is None or self.in_answer else self.splitter.flush()
        self.lead -= len(piece)
        self._text.append((self._stream.push(piece) if piece else "") + self._stream.flush())
        return len(self._text[-1]) or (self.splitter.unread() - before if self.splitter else 0)

    def stretch(self) -> tuple[str, str | None]:
        """The text and the thinking that are new since the last stretch."""
        text, self._text = "".join(self._text), []
        thought = self.splitter.take_thought() if self.splitter else None
        self._saved_text.append(text)
        self._saved_thought += [] if thought is None else [thought]
        self.saved_characters += len(text)
        return text, thought

    def text(self) -> str:
        return "".join(self._saved_text + self._text)

    def whole(self) -> tuple[str, str | None]:
        self.stretch()
        return self.text(), "".join(self._saved_thought) if self._saved_thought else None
