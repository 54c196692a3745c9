"""The parts that the core needs for data, and that no spec names."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

from lmloom._errors import LmloomError
from lmloom._interfaces.conversation import ChatTemplate
from lmloom._interfaces.corpus import Corpus
from lmloom._interfaces.data import Data, Example
from lmloom._interfaces.spec import Spec
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._runtime.console import Console

NO_CORPUS = "reading data needs the plugin lmloom-data. Install it, or enable it in registry.toml."


class Corpora(Protocol):
    """A part of the kind "corpus". Its datasets are both a `Dataset` and a `Tokenised`."""

    def open(self, data: Data, console: Console, *, training: bool) -> Corpus:
        """Open the data of any reader."""

    def dataset(self, spec: Spec, examples: Sequence[Example], *, may_drop: bool = True) -> Any:
        """Lay out examples as training would. Unless it `may_drop` a long one, it refuses it."""

    def inputs(self, spec: Spec, examples: Sequence[Example], too_long: str | None) -> Any:
        """Lay out every example without its targets. `too_long` stands in for the spec's own."""


def corpora() -> Corpora:
    if not catalog().matches("corpus", DEFAULT):
        raise LmloomError(NO_CORPUS)
    return cast(Corpora, catalog().find("corpus", DEFAULT).load()())


def open_corpus(data: Data, console: Console, *, training: bool = True) -> Corpus:
    """Open the data for one command, with its own corpus or else with the default one."""
    own = data.corpus(console, training=training)
    return own or corpora().open(data, console, training=training)


def chat_template() -> ChatTemplate:
    return cast(ChatTemplate, catalog().find("chat_template", DEFAULT).load()())
