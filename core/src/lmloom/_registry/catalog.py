"""The installed plugins, and the parts that they offer."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import operator
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import attrs

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.part import Part

BUNDLE = "lmloom"
DEFAULT = "default"
NAME = r"\w[\w.-]*"
# The kinds of part in each of our plugins. Only errors use this, to say what to install.
_SUPPLIERS = {
    "analysis": ("callback", "probe"),
    "chat": ("chat_template",),
    "data": ("corpus", "data", "loader"),
    "decoding": ("decoder", "processor", "drafter"),
    "devkit": ("devkit",),
    "embeddings": ("embedding",),
    "flops": ("flop_meter",),
    "huggingface": ("family", "model_source", "tokenizer"),
    "kernels": ("kernels",),
    "linear_attention": ("attention",),
    "lora": ("adapter",),
    "moe": ("feed_forward",),
    "objectives": ("head", "objective"),
    "optimizers": ("adapter", "optimizer", "schedule"),
    "parallel": ("parallel",),
    "presets": ("preset",),
    "projections": ("projection",),
    "recurrent": ("encoder",),
    "regularizers": ("regularizer",),
    "rlhf": ("head", "objective", "reward", "task"),
    "scoring": ("evaluator",),
    "tokenizers": ("tokenizer",),
    "transfer": ("head", "objective", "task"),
    "transformer": (
        "attention", "attention_mod", "encoder", "feed_forward", "norm", "positions", "residual",
    ),
}  # fmt: skip


@functools.cache
def own_metadata() -> importlib.metadata.PackageMetadata:
    """The metadata of the distribution that holds the core: the bundle, or else the core alone."""
    try:
        return importlib.metadata.metadata(BUNDLE)
    except importlib.metadata.PackageNotFoundError:
        return importlib.metadata.metadata("lmloom-core")


@attrs.define(eq=False)
class Plugin:
    """One plugin, and how loading it went. `origin` is an entry point, a single file or None."""

    name: str
    origin: importlib.metadata.EntryPoint | Path | None
    state: Literal["waiting", "loading", "loaded", "failed", "disabled"] = "waiting"
    error: str | None = None
    traceback: str | None = None

    distribution: str | None = attrs.field(init=False, default=None)
    version: str | None = attrs.field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        if installed := getattr(self.origin, "dist", None):
            metadata = installed.metadata
            self.distribution, self.version = metadata["Name"], metadata["Version"]

    @functools.cached_property
    def is_ours(self) -> bool:
        """Whether it is released with lmloom, which keeps the runs of earlier versions working."""
        if not self.distribution or self.distribution != f"lmloom-{self.name}":
            return self.distribution == BUNDLE
        own = importlib.metadata.metadata(self.distribution)
        core = own_metadata()
        return all(own.get_all(key) == core.get_all(key) for key in ("Author", "Version"))

    @functools.cached_property
    def package(self) -> str:
        """The name under which its code is imported."""
        if isinstance(self.origin, importlib.metadata.EntryPoint):
            return self.origin.module.partition(".")[0]
        return f"lmloom_file_{self.name}"

    @functools.cached_property
    def editable(self) -> bool:
        """Whether its code can change without a new version."""
        if not (installed := getattr(self.origin, "dist", None)):
            return isinstance(self.origin, Path)
        source = json.loads(installed.read_text("direct_url.json") or "{}")
        return bool(source.get("dir_info", {}).get("editable"))

    @functools.cached_property
    def source_hash(self) -> str:
        """A hash of its Python files, wherever they lie and whatever their line ends.

        It is taken once, as an edit changes nothing in a process that has imported them.
        """
        digest = hashlib.sha256()
        for path in self._sources():
            digest.update(b"\n".join(path.read_bytes().splitlines()) + b"\0")
        return digest.hexdigest()

    def _sources(self) -> list[Path]:
        if not isinstance(self.origin, importlib.metadata.EntryPoint):
            return [self.origin] if self.origin else []
        package = importlib.util.find_spec(self.package)
        assert package  # The plugin has been imported.
        if folders := package.submodule_search_locations:
            return [path for folder in folders for path in sorted(Path(folder).rglob("[!.]*.py"))]
        return [Path(str(package.origin))]


@attrs.frozen
class Entry:
    """One offered part. Its `target` is its class, or "module:Class" to import when it is used."""

    kind: str
    name: str
    target: type[Part] | str
    summary: str
    default: bool
    plugin: Plugin

    @property
    def qualifiers(self) -> list[str]:
        """What may stand before a colon and the name. Two plugins can differ only in the second."""
        return list(filter(None, [self.plugin.name, self.plugin.distribution]))

    def answers_to(self, name: str) -> bool:
        qualifier, _, bare = name.rpartition(":")
        named = bare == self.name or (self.default and bare == DEFAULT)
        return named and qualifier in ("", *self.qualifiers)

    def load(self) -> type[Part]:
        if not isinstance(self.target, str):
            return self.target
        try:
            with contextlib.redirect_stdout(sys.stderr):
                return _of_kind(pkgutil.resolve_name(self.target), self.kind)
        except (Exception, SystemExit) as error:
            raise LmloomError(
                f'cannot load {self.kind} "{self.name}" from {self.target}: {error!r}. '
                f"`lmloom plugin check {self.plugin.name}` shows where."
            ) from error

    def offers(self, cls: type) -> bool:
        """Whether this is the entry for `cls`, found without importing other packages' parts."""
        if isinstance(self.target, str) and self.target.rpartition(":")[2] != cls.__qualname__:
            return False
        try:
            return self.load() is cls
        except LmloomError:
            return False


def _of_kind(cls: object, kind: str) -> type[Part]:
    if not (isinstance(cls, type) and issubclass(cls, Part)):
        raise TypeError(f"expected a subclass of lmloom.Part, got {cls!r}")
    if (own := getattr(cls, "kind", None)) != kind:
        raise TypeError(f'{cls.__name__} is registered as a "{kind}", but its kind is "{own}"')
    return cls


@attrs.define
class Registry:
    """What a plugin's `lmloom_register` hook receives."""

    _plugin: Plugin
    _entries: list[Entry]

    def add(
        self,
        kind: str,
        name: str,
        part: type[Part] | str,
        summary: str = "",
        *,
        default: bool = False,
    ) -> None:
        """Offer a part, as its class or as "module:Class", which is imported only when used.

        With `default` it also answers to the name "default".
        """
        for word in (kind, name):
            if not re.fullmatch(NAME, word):
                raise ValueError(f'"{word}" must be letters, digits, "-", "_" and "."')
        if not isinstance(summary, str):
            raise TypeError(f'the summary of "{name}" must be a string')
        if any((entry.kind, entry.name) == (kind, name) for entry in self._entries):
            raise ValueError(f'{kind} "{name}" is added twice')
        if not isinstance(part, str):
            text = inspect.cleandoc(_of_kind(part, kind).__doc__ or "")
            summary = summary or text.partition("\n")[0]
        self._entries.append(Entry(kind, name, part, summary, default, self._plugin))


class Catalog:
    """Every offered part, in an order that does not depend on how the plugins were installed."""

    def __init__(self, plugins: Sequence[Plugin], prefer: Mapping[str, str]) -> None:
        self.plugins, self.prefer = plugins, prefer
        self.entries: list[Entry] = []
        self.kinds: dict[str, list[Entry]] = {}

    def add(self, entries: Iterable[Entry]) -> None:
        order = operator.attrgetter("kind", "name", "qualifiers")
        self.entries = sorted([*self.entries, *entries], key=order)
        by_kind = itertools.groupby(self.entries, lambda entry: entry.kind)
        self.kinds = {kind: list(group) for kind, group in by_kind}

    def of_kind(self, kind: str) -> list[Entry]:
        if kind not in self.kinds:
            advice = self._what_to_install(kind) or suggest(kind, self.kinds)
            raise LmloomError(f'no installed plugin has a part of kind "{kind}". {advice}')
        return self.kinds[kind]

    def matches(self, kind: str, name: str) -> list[Entry]:
        return [entry for entry in self.kinds.get(kind, ()) if entry.answers_to(name)]

    def find(self, kind: str, name: str) -> Entry:
        """The part called "name" or "plugin:name"."""
        if not (matches := self.matches(kind, name)):
            names = [entry.name for entry in self.kinds.get(kind, ())]
            advice = self._what_to_install(kind)
            if names:
                advice = f"{suggest(name, names)} {advice}".strip()
            advice = advice or "Install a plugin that supplies one."
            if name == DEFAULT:
                raise LmloomError(f"no plugin supplies a default {kind}. {advice}")
            raise LmloomError(f'no {kind} named "{name}". {advice}')
        preferred = self.prefer.get(f"{kind}.{name}")
        if preferred and not (matches := self.matches(kind, f"{preferred}:{name}")):
            raise LmloomError(
                f'registry.toml prefers {kind} "{name}" from "{preferred}", which supplies none. '
                "See `lmloom plugin list`."
            )
        if len(matches) > 1:
            owners = [self._owner(entry) for entry in matches]
            raise LmloomError(
                f'{" and ".join(owners)} each supply {kind} "{name}". Write "{owners[0]}:'
                f'{matches[0].name}", or put "{kind}.{name}" = "{owners[0]}" under [prefer] in '
                "registry.toml."
            )
        return matches[0]

    def entry_for(self, cls: type) -> Entry | None:
        entries = self.kinds.get(getattr(cls, "kind", ""), ())
        return next((entry for entry in entries if entry.offers(cls)), None)

    def name_of(self, cls: type) -> str:
        """What a spec's `type` calls `cls`. A class that was never registered has its own name."""
        entry = self.entry_for(cls)
        return self.unique_name(entry) if entry else f"python:{cls.__name__}"

    def unique_name(self, entry: Entry) -> str:
        alone = self.matches(entry.kind, entry.name) == [entry]
        return entry.name if alone else f"{self._owner(entry)}:{entry.name}"

    def _what_to_install(self, kind: str) -> str:
        """A sentence that names our absent plugins with parts of that kind, if there are any."""
        present = {entry.plugin.name for entry in self.entries}
        absent = [name for name in _SUPPLIERS if kind in _SUPPLIERS[name] and name not in present]
        if not absent:
            return ""
        packages = " or ".join(f"lmloom-{name}" for name in absent)
        return f"You may have to install {packages}, or enable it in registry.toml."

    def _owner(self, entry: Entry) -> str:
        alone = self.matches(entry.kind, f"{entry.plugin.name}:{entry.name}") == [entry]
        return entry.qualifiers[0 if alone else -1]
