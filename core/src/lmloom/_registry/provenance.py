"""Which plugin supplied each part of a run, so that the same one serves it later."""

import shlex
from pathlib import Path
from typing import Self

import attrs
from attrs.validators import matches_re, optional

from lmloom._errors import LmloomError
from lmloom._registry.catalog import NAME, Catalog, Entry
from lmloom._registry.distributions import BUNDLE

# A run may come from anyone, and these words end up in a command for the user to type.
_WORD = optional(matches_re(r"\w[\w.+!-]*"))


@attrs.frozen(kw_only=True)
class Provenance:
    """A one-file plugin has a `file`, any other a `distribution` and a `version`."""

    kind: str
    name: str = attrs.field(validator=matches_re(NAME))
    plugin: str
    distribution: str | None = attrs.field(validator=_WORD)
    version: str | None = attrs.field(validator=_WORD)
    file: str | None
    source_hash: str | None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        plugin = entry.plugin
        return cls(
            kind=entry.kind,
            name=entry.name,
            plugin=plugin.name,
            distribution=plugin.distribution,
            version=plugin.version,
            file=plugin.origin.name if isinstance(plugin.origin, Path) else None,
            source_hash=plugin.source_hash if plugin.editable or not plugin.is_ours else None,
        )

    def covers(self, kind: str, name: str) -> bool:
        qualifier, _, bare = name.rpartition(":")
        same = (kind, bare) == (self.kind, self.name)
        return same and qualifier in ("", self.plugin, self.distribution)

    def find(self, catalog: Catalog, name: str) -> Entry:
        """The part from the same plugin, whatever has been installed or preferred since.

        If that plugin is gone, the one part of that `name` will do, as when a file was packaged.
        """
        same = catalog.matches(self.kind, f"{self.plugin}:{self.name}")
        exact = [entry for entry in same if entry.plugin.distribution == self.distribution]
        present = any(plugin.name == self.plugin for plugin in catalog.plugins)
        found = exact or same or ([] if present else catalog.matches(self.kind, name))
        if len(found) != 1:
            raise LmloomError(
                f'{self.kind} "{self.name}" came from the plugin "{self.plugin}". '
                + self._remedy(catalog)
            )
        return found[0]

    def _remedy(self, catalog: Catalog) -> str:
        states = {plugin.state for plugin in catalog.plugins if plugin.name == self.plugin}
        if "disabled" in states:
            return "registry.toml disables it."
        if "failed" in states:
            return "It failed to load: see `lmloom plugin list --traceback`."
        if self.file:
            return (
                f'Get its file, and put module = "{self.file}" under [plugins.{self.plugin}] in '
                "registry.toml."
            )
        bundled = self.distribution == BUNDLE  # Then it also exists on its own.
        distribution = f"lmloom-{self.plugin}" if bundled else self.distribution
        return f"Run: pip install {shlex.quote(f'{distribution}=={_public(self.version)}')}"

    def change(self, entry: Entry) -> str | None:
        """How the plugin of `entry` differs from the one on record. Ours may be upgraded."""
        now = entry.plugin
        if now.name != self.plugin:
            return f'"{now.name}" supplies {self.kind} "{self.name}" in place of "{self.plugin}"'
        if now.is_ours:
            return None
        if self.version and now.version and _public(now.version) != _public(self.version):
            return f'"{now.name}" was version {_public(self.version)} and is now {now.version}'
        if self.source_hash and now.source_hash != self.source_hash:
            return f'the source of "{now.name}" has been edited'
        return None


def _public(version: str | None) -> str:
    """Runs from 0.1 have the bundle as "0.1.0+all", which is the same code as 0.1.0."""
    return str(version).partition("+")[0]
