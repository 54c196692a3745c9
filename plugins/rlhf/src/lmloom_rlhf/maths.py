"""Whether an answer ends in the right number or formula.

The result is found here, since math-verify's own search takes 1 from "1e3" and 2 from "2^{10}".
math-verify then reads and compares whatever is more than a decimal.
"""

import functools
import os
import re
import threading
from decimal import Decimal
from typing import Any

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3})?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}"  # Braces, up to four deep.
_COMMAND = (
    rf"\\[dt]?frac ?(?:{_GROUP}|\d) ?(?:{_GROUP}|\d)|\\sqrt(?:\[\d+\])?(?:{_GROUP}|\d)|\\pi\b"
)
_FACTOR = rf"(?:(?:{_DECIMAL})(?: ?(?:{_COMMAND}))*|(?:{_COMMAND})+)(?:\^(?:{_GROUP}|-?\d+))?"
_NUMBER = re.compile(rf"(?:(?<![\d)}}])-)?(?:\d+ \d+/\d+|{_FACTOR}(?: ?/ ?-?{_FACTOR})?)")
_BOXED = re.compile(rf"\\boxed ?({_GROUP})")
_WORD = re.compile(r"(?<![\\a-zA-Z])([a-zA-Z]{3}|[a-zA-Z]{2}\s)|####|: |\n")
_SECONDS = 5  # for math-verify, as a power can take for ever


def is_readable(right: str) -> bool:
    result = _result(right, formula=True)
    return _decimal(result) is not None or bool(result and _parsed(result))


def agrees(right: str, answer: str) -> bool:
    """Where the right answer is one number, a sum that is left undone is not that number."""
    expected = _result(right, formula=True)
    found = _result(answer, formula=not _NUMBER.fullmatch(expected))
    if None not in (decimals := (_decimal(expected), _decimal(found))):
        return decimals[0] == decimals[1]
    if not found:
        return False
    import math_verify

    return bool(math_verify.verify(_parsed(expected), _parsed(found), timeout_seconds=_timeout()))


def _result(text: str, *, formula: bool) -> str:
    """What is boxed, or else a `formula` that stands alone or in dollars, or the last number."""
    text = re.sub(r"\\[!$]|(?<=\d)\{(?=,\})|(?<=\{,)\}", "", text).replace("−", "-")
    if boxed := _BOXED.findall(text):
        return str(boxed[-1][1:-1].strip())
    in_dollars = re.findall(r"\$([^$]+)\$(?!\d)", text)[-1:]
    for candidate in [text, *in_dollars] if formula else []:
        value: str = candidate.rpartition("=")[2].strip("$ \n").removesuffix(".")
        has_unit = re.fullmatch(rf"-?{_DECIMAL} ?(%|°| [a-zA-Z]+)", value)
        if re.search(r"[\d\\]", value) and not (_WORD.search(candidate.strip()) or has_unit):
            return value
    return str(["", *_NUMBER.findall(text)][-1])


def _decimal(result: str) -> Decimal | None:
    return Decimal(result.replace(",", "")) if re.fullmatch(f"-?{_DECIMAL}", result) else None


@functools.lru_cache(maxsize=4096)
def _parsed(result: str) -> list[Any]:
    import math_verify

    if (decimal := _decimal(result)) is not None:
        result = f"{decimal:f}"
    latex = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", result)
    latex = re.sub(r"\^(-?\d+)", r"^{\1}", latex)
    how = [math_verify.LatexExtractionConfig()]
    return list(math_verify.parse(f"${latex}$", how, "no_fallback", "first_match", _timeout()))


def _timeout() -> int | None:
    """Its clock is a signal, which only the main thread of a POSIX process can take."""
    is_main = threading.current_thread() is threading.main_thread()
    return _SECONDS if is_main and os.name == "posix" else None
