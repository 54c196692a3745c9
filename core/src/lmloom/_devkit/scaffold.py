"""Fills in the templates."""

import keyword
import os
import re
import string
import warnings
from pathlib import Path

from lmloom._errors import LmloomError, suggest
from lmloom._registry.catalog import BUNDLE, own_metadata
from lmloom._registry.discovery import catalog

_TEMPLATES = Path(__file__).with_name("templates")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "example.toml": "example.toml",
    ".gitignore": "gitignore",
    "src/$package/__init__.py": "__init__.py",
    "src/$package/py.typed": "py.typed",
    "src/$package/$kind.py": "$kind/part.py",
    "tests/test_$module.py": "$kind/test.py",
}
_TABLES = {
    "adapter": "[[adapter]]",
    "attention": "[encoder.attention]",
    "attention_mod": "[[encoder.attention.mods]]",
    "embedding": "[model.embedding]",
    "feed_forward": "[encoder.feed_forward]",
    "norm": "[encoder.norm]",
    "positions": "[encoder.positions]",
    "regularizer": "[[regularizer]]",
    "residual": "[encoder.residual]",
}


def new_plugin(folder: str | os.PathLike[str], *, kind: str, name: str) -> list[Path]:
    """Write a package with one working part, its tests and a spec, and return its files."""
    folder = Path(folder).expanduser()
    kinds = [path.name for path in _TEMPLATES.iterdir() if path.is_dir()]
    if kind not in kinds:
        raise LmloomError(f'there is no template of kind "{kind}". {suggest(kind, kinds)}')
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9]*([-_][a-zA-Z0-9]+)*", name):
        raise LmloomError(f'"{name}" cannot name a package. Use a name such as "gated-conv".')
    _refuse_if_taken(kind, name)
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        raise LmloomError(f"{folder} is not an empty folder. Choose another.")
    cls, module = _camel_case(name), name.lower().replace("-", "_")
    words = {
        "lmloom": f"{own_metadata()['Name']}>=0.2",
        "kind": kind,
        "name": name,
        "module": module,
        "package": f"lmloom_{module}",
        "Class": cls + _camel_case(kind) * (keyword.iskeyword(cls) or cls in _names_in(kind)),
        "use": 'predict runs/first "warp weft"'
        if kind == "head"
        else 'generate runs/first --prompt "The"',
        "table": _TABLES.get(kind, f"[{kind}]"),
    }

    def filled(text: str) -> str:
        return string.Template(text).substitute(words)

    stems = {file.stem for file in (_TEMPLATES / kind).glob("*.in")} - {"part.py", "test.py"}
    own = {stem: f"$kind/{stem}" for stem in sorted(stems)}
    paths = {folder / filled(path): filled(source) for path, source in (_FILES | own).items()}
    paths = {path: template for path, template in paths.items() if not path.exists()}
    try:
        for path, template in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            text = (_TEMPLATES / f"{template}.in").read_text(encoding="utf-8")
            path.write_text(filled(text), encoding="utf-8")
    except OSError as error:
        raise LmloomError(f"cannot write to {folder}: {error.strerror}") from None
    return list(paths)


def _camel_case(name: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.split("[-_]", name))


def _names_in(kind: str) -> set[str]:
    """The classes that a template imports or defines, which the new one must not hide."""
    files = (_TEMPLATES / kind).glob("*.py.in")
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    return set(re.findall(r"(?:import|class|,) ([A-Z]\w*)", code))


def _refuse_if_taken(kind: str, name: str) -> None:
    known = catalog()
    for plugin in (plugin for plugin in known.plugins if plugin.name == name.lower()):
        if plugin.distribution == BUNDLE:
            raise LmloomError(f'"{name}" is one of lmloom\'s own plugins. Choose another name.')
        warnings.warn(f'a plugin "{name}" is already there; this may replace it', stacklevel=1)
    if others := [e.plugin.name for e in known.matches(kind, name) if e.plugin.name != name]:
        raise LmloomError(f'{others[0]} already supplies {kind} "{name}". Choose another name.')
