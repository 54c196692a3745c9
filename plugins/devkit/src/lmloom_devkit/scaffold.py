"""Writes a new plugin by filling in the templates."""

import difflib
import keyword
import re
import shlex
import string
import warnings
from collections.abc import Iterable
from pathlib import Path

import lmloom

_BUNDLE = "lmloom"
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


class Scaffold(lmloom.Part):
    """Does the work of `lmloom.new_plugin` and `lmloom plugin new`."""

    kind = "devkit"

    def write(self, folder: Path, kind: str, name: str) -> list[Path]:
        _refuse_unless_free(folder, kind, name)
        words = _words(kind, name)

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
            raise lmloom.LmloomError(f"cannot write to {folder}: {error.strerror}") from None
        return list(paths)

    def command(self, folder: Path, kind: str, name: str, as_json: bool) -> None:
        files = self.write(folder.expanduser(), kind, name)
        if as_json:
            lmloom.cli.write_json({"files": files})
            return
        (part,) = (file for file in files if file.name == f"{kind}.py")
        lmloom.cli.write(
            f"Wrote {folder}. The part is in {part}. Next:\n"
            f"  cd {shlex.quote(str(folder))}\n"
            "  pip install -e '.[test]'\n"
            f"  lmloom plugin check {name}\n"
            "  lmloom train example.toml --out runs/first\n"
        )


def suggest(word: str, choices: Iterable[str]) -> str:
    """Offer the nearest choice in a sentence, or all of them if none is near."""
    choices = sorted(set(choices))
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(choices)}."


def _refuse_unless_free(folder: Path, kind: str, name: str) -> None:
    kinds = [path.name for path in _TEMPLATES.iterdir() if path.is_dir()]
    if kind not in kinds:
        raise lmloom.LmloomError(f'there is no template of kind "{kind}". {suggest(kind, kinds)}')
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9]*([-_][a-zA-Z0-9]+)*", name):
        raise lmloom.LmloomError(
            f'"{name}" cannot name a package. Use a name such as "gated-conv".'
        )
    other = "Choose another name."
    for plugin in lmloom.list_plugins():
        if plugin["name"] == name.lower():
            if plugin["distribution"] == _BUNDLE:
                raise lmloom.LmloomError(f'"{name}" is one of lmloom\'s own plugins. {other}')
            warnings.warn(f'a plugin "{name}" is already there; this may replace it', stacklevel=1)
        if plugin["name"] != name and {"kind": kind, "name": name} in plugin["parts"]:
            raise lmloom.LmloomError(f'{plugin["name"]} already supplies {kind} "{name}". {other}')
    if name == "default":
        raise lmloom.LmloomError(f'"default" names the default {kind}. {other}')
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        raise lmloom.LmloomError(f"{folder} is not an empty folder. Choose another.")


def _words(kind: str, name: str) -> dict[str, str]:
    """The value of each `$word` in the templates."""
    module, cls = name.lower().replace("-", "_"), _camel_case(name)
    code = "".join(file.read_text("utf-8") for file in (_TEMPLATES / kind).glob("*.py.in"))
    if keyword.iskeyword(cls) or cls in re.findall(r"(?:import|class|,) ([A-Z]\w*)", code):
        cls += _camel_case(kind)  # It must not hide a class that the template uses.
    # The bundle and the separate packages own the same files, so it has to ask for what is there.
    is_bundled = any(plugin["distribution"] == _BUNDLE for plugin in lmloom.list_plugins())
    return {
        "lmloom": "lmloom>=0.3" if is_bundled else "lmloom-core>=0.3",
        "test": '"pytest"' if is_bundled else '"lmloom-devkit", "pytest"',
        "kind": kind,
        "name": name,
        "module": module,
        "package": f"lmloom_{module}",
        "Class": cls,
        "use": 'predict runs/first "warp weft"'
        if kind == "head"
        else 'generate runs/first --prompt "The"',
        "table": _TABLES.get(kind, f"[{kind}]"),
    }


def _camel_case(name: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.split("[-_]", name))
