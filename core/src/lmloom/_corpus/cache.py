"""Each split is tokenised once, and found again by its text and its tokenizer."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

from lmloom._corpus.pieces import Piece
from lmloom._corpus.splits import Split
from lmloom._corpus.tokens import Tokens, write_tokens
from lmloom._errors import LmloomError
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._spec.write import as_table, learned_state

_LAYOUT = 1  # Raise it whenever the same text and tokenizer would give other files.


def cached_tokens(
    split: Split, tokenizer: Tokenizer, watch: Callable[[Split], Iterable[Piece]] = Split.pieces
) -> Tokens:
    """`watch` gives the split's pieces, and may show how far they have come."""
    root = Path(os.environ.get("LMLOOM_CACHE") or platformdirs.user_cache_dir("lmloom"))
    folder = root / "tokens" / _key(split, tokenizer)
    try:
        if not _whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as scratch:
                (draft := Path(scratch, "tokens")).mkdir()
                write_tokens(watch(split), tokenizer, draft)
                with contextlib.suppress(OSError):  # Another run has just written the same.
                    draft.rename(folder)
        return Tokens(folder)
    except OSError as error:
        raise LmloomError(
            f"cannot write the token cache in {root}: {error.strerror}. "
            "Set LMLOOM_CACHE to a folder that has room."
        ) from None


def _key(split: Split, tokenizer: Tokenizer) -> str:
    """The ids of the first piece are in the key to catch a tokenizer whose code was edited."""
    probe = [int(symbol) for symbol in tokenizer.tokenize(next(split.pieces()).text)]
    identity = [as_table(tokenizer), learned_state(tokenizer), tokenizer.size, probe]
    return hashlib.sha256(repr([_LAYOUT, split.fingerprint, identity]).encode()).hexdigest()[:32]


def _whole(folder: Path) -> bool:
    try:
        tokens = Tokens(folder)
        return bool(tokens.edges()[-1] == len(tokens.ids()))
    except (OSError, ValueError, KeyError):
        return False
