"""The ids of the words seen so far. Most of a long text is words that have come before.

Text is cut only where BPE's own pattern cuts it too: at the space before anything visible, and
`finely` also at the line end after it, and between a letter and a mark of ASCII.
"""

import array
import re
from collections.abc import Callable, Sequence

_MOST = 2**23  # characters of words, which take up to 150 MB

# One split at the spaces makes the words. So a space that is no cut is held, and a cut gets one.
_HELD, _BARE = "\ud800", "\ud801"  # They are in no text.
_IN_A_GAP = re.compile(r" (?![^\s\udc80-\udcff])")
_AFTER_A_WORD = re.compile(r"\n(?<=[^\s\ud800]\n)")
_WITHIN = re.compile(r"[A-Za-z](?=[!-/:-@\[-`{-~])|[!-&(-/:-@\[-`{-~](?=[A-Za-z])")


class Lexicon(dict[str, str]):
    """A key follows a space, unless it starts with a line end or with `_BARE`.

    A value has the bytes of its ids as characters, because strings are the fastest to join.
    """

    def __init__(self, encode: Callable[[str], Sequence[int]], *, finely: bool = True) -> None:
        self._encode, self._finely, self._size = encode, finely, 0

    def ids(self, text: str) -> list[int]:
        text = text.replace("  ", f"{_HELD} ").replace(f" {_HELD}", 2 * _HELD)  # most, and sooner
        text = _IN_A_GAP.sub(_HELD, _BARE + text)
        words = (_AFTER_A_WORD.sub(" \n", text) if self._finely else text).split(" ")
        return array.array("I", "".join(map(self.__getitem__, words)).encode("latin-1")).tolist()

    def __missing__(self, word: str) -> str:
        if self._finely and len(word) < 100 and (cut := _WITHIN.search(word)):
            ids = self[word[: cut.end()]] + self[_BARE + word[cut.end() :]]
        else:
            spelled = word[1:] if word[0] == _BARE else word if word[0] == "\n" else f" {word}"
            ids = str(array.array("I", self._encode(spelled.replace(_HELD, " "))), "latin-1")
        if self._size > _MOST:
            self.clear()
            self._size = 0
        self[word], self._size = ids, self._size + len(word)
        return ids
