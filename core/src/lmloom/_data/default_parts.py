"""The parts that the core needs for data, and that no spec names."""

from typing import cast

from lmloom._errors import LmloomError
from lmloom._interfaces.conversation import ChatTemplate
from lmloom._interfaces.corpus import Corpus
from lmloom._interfaces.data import Data
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._runtime.console import Console

NO_CORPUS = "reading data needs the plugin lmloom-data. Install it, or enable it in registry.toml."


def open_corpus(data: Data, console: Console, *, training: bool = True) -> Corpus:
    """Open the data for one command, with its own corpus or else with the default one."""
    if own := data.corpus(console, training=training):
        return own
    if not catalog().matches("corpus", DEFAULT):
        raise LmloomError(NO_CORPUS)
    corpora = catalog().find("corpus", DEFAULT).load()()
    return cast(Corpus, corpora.open(data, console, training=training))  # type: ignore[attr-defined]


def chat_template() -> ChatTemplate:
    return cast(ChatTemplate, catalog().find("chat_template", DEFAULT).load()())
