"""Whether the code of a run's parts is still the code that it was trained with."""

import os
import warnings
from collections.abc import Iterator, Mapping

import attrs

from lmloom._api.manifest import Manifest, code_of, deciding, entries_of
from lmloom._api.run_folder import RunFolder
from lmloom._errors import LmloomError
from lmloom._interfaces.spec import Spec
from lmloom._registry.fingerprints import PYTHON
from lmloom._registry.settings import ALLOW_CODE_CHANGE

_FLAG = "--allow-code-change, or allow_code_change=True in Python"


def code_changes(run: RunFolder, spec: Spec, *, allowed: bool) -> list[str]:
    """What has changed for a run that is to go on. Any change is refused unless it is `allowed`."""
    manifest, spec = run.manifest(), deciding(spec)
    changes = _changed_plugins(manifest, spec) or [*_edited_parts(manifest, code_of(spec))]
    if changes and not (allowed or os.environ.get(ALLOW_CODE_CHANGE)):
        raise LmloomError(
            f"{run.path} was trained with other code: {'; '.join(changes)}. Put that code back, or "
            f"start again with --overwrite. To go on with the new code, pass {_FLAG}."
        )
    return changes


def refuse_if_edited(run: RunFolder, spec: Spec, *, allowed: bool, only: str = "") -> None:
    """For a run that is opened. What matters is the code of its model, or `only` of one kind."""
    if allowed or os.environ.get(ALLOW_CODE_CHANGE):
        return
    manifest = run.manifest()
    spec = attrs.evolve(spec, callback=(), loader=None, optimizer=None, schedule=None)
    now = {name: own for name, own in code_of(spec).items() if name.startswith(only)}
    if edits := [*_edited_parts(manifest, now, certain=True)]:
        raise LmloomError(
            f"{run.path} was trained with other code: {'; '.join(edits)}. Put that code back, or "
            f"train it again. To use its weights with the new code, pass {_FLAG}."
        )
    comparable = manifest.code and all(own.startswith(PYTHON) for own in manifest.code.values())
    if not comparable and (changes := "; ".join(_changed_plugins(manifest, spec))):
        warnings.warn(f"plugins have changed since {run.path} was saved: {changes}", stacklevel=1)


def _changed_plugins(manifest: Manifest, spec: Spec) -> list[str]:
    used = {(entry.kind, entry.name): entry for entry in entries_of(spec)}
    records = (record for record in manifest.parts if (record.kind, record.name) in used)
    changes = {record.change(used[record.kind, record.name]) for record in records}
    return sorted(filter(None, changes))


def _edited_parts(
    manifest: Manifest, code: Mapping[str, str], *, certain: bool = False
) -> Iterator[str]:
    """Unless a change has to be `certain`, code that cannot be compared counts as one."""
    for name, now in code.items():
        if (before := manifest.code.get(name, now)) == now:
            continue
        if before.startswith(PYTHON):
            yield f"the code of {name}, or a value that it reads, has been edited"
        elif not certain:
            yield f"{name} ran under another version of Python"
