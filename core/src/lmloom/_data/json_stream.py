"""JSON that is not laid out a record to a line, read one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import NoReturn, TextIO

import attrs

from lmloom._errors import LmloomError
from lmloom._interfaces.source import LONGEST_RECORD

_BLOCK = 2**16  # characters
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


@attrs.define
class JsonStream:
    """`text[at:]` has been read from the file and is yet to be parsed. It starts on `line`."""

    name: str
    file: TextIO
    text: str = ""
    at: int = 0
    line: int = 1

    def __iter__(self) -> Iterator[tuple[int, object]]:
        """The items of each array, and any value outside one, with the line on which it starts."""
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    self._fail('expected "," or "]"' if self._peek() else "it ends too soon")

    def _value(self) -> tuple[int, object]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:  # Perhaps the rest is still to be read.
                if len(self.text) - self.at > LONGEST_RECORD:
                    self._fail(f"a record is broken, or has over {LONGEST_RECORD:,} characters")
                if not self._read():
                    self._advance(error.pos)
                    self._fail(error.msg.removesuffix(" at"))
            except (ValueError, RecursionError):
                self._fail("too deep or too long")
            else:
                line = self.line
                self._advance(end)
                return line, value

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while space := _SPACE.match(self.text, self.at):
            self._advance(space.end())
            if self.at < len(self.text) or not self._read():
                break
        return self.text[self.at : self.at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self.at += found
        return found

    def _read(self) -> bool:
        """It doubles what is held, so that a long record is parsed only a few times."""
        if more := self.file.read(max(_BLOCK, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _fail(self, reason: str) -> NoReturn:
        raise LmloomError(f"{self.name}, line {self.line}: this is not valid JSON ({reason})")
