"""The manual of the last release, and what has changed among the names that it shows."""

import ast
import functools
import importlib
import inspect
import io
import re
import subprocess
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

import lmloom

RELEASE, VERSION = "fd5e70e56e1a780a7a01dd403896782f30009ff7", "0.2.0"
ROOT = Path(__file__).parents[2]
GENERATED = ("api", "plugin-api", "parts", "spec-keys", "commands")
WORD = r"[\w-]+"
GONE = "is gone"
# What the pages call an object of each class, as in `layout.pick`.
VARIABLES = {
    "batch": "Batch",
    "blueprint": "Blueprint",
    "frontier": "Frontier",
    "layout": "Layout",
    "model": "Model",
    "progress": "Progress",
    "registry": "Registry",
    "source": "Source",
    "spec": "Spec",
    "tokenizer": "Tokenizer",
}


class Change(NamedTuple):
    """What became of a name. Its owner is a module, a class, a function, a part or a command."""

    owner: str
    name: str
    what: str = GONE


@functools.cache
def release():
    """The text of each of the release's pages, examples and source files, by its path."""
    paths = ["README.md", "docs", "examples", "core/src", "plugins"]
    try:
        git = subprocess.run(
            ["git", "archive", RELEASE, *paths], cwd=ROOT, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"the last release, {RELEASE[:7]}, is not in this copy's git history")
    with tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
        files = [member for member in archive if member.isfile()]
        return {file.name: archive.extractfile(file).read().decode() for file in files}


def reference(name):
    return release()[f"docs/reference/{name}.md"]


def written_pages():
    """The text of each page that is for users, and is not generated."""
    left_out = ["docs/CONTRIBUTING.md", *(f"docs/reference/{name}.md" for name in GENERATED)]
    for path, text in release().items():
        is_page = re.fullmatch(r"(docs/.*|README)\.md", path)
        if is_page and path not in left_out and not path.startswith("docs/explanation/"):
            yield text


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def sections(text, level):
    """The text under each heading of that level, by its title."""
    _, *pieces = re.split(rf"^{'#' * level} `?(.*?)`?\n", text, flags=re.MULTILINE)
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def rows(text):
    """The cells of each row of the tables in a text, without their headers."""
    lines = re.findall(r"^\| (.*) \|$(?!\n\|-)", text, re.MULTILINE)
    return [line.split(" | ") for line in lines]


def code_words(text):
    """The words that are in code font within a sentence."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(re.findall(WORD, " ".join(re.findall(r"`([^`]+)`", prose))))


def unexplained(changes, changelog):
    """The changes that have no upgrade step among those of later versions.

    A step names both the name and its owner. For a name that is gone, they must be in the bold
    opening of a step in the section for such names, since other steps mention names that remain.
    """
    since = changelog.partition(f"## {VERSION}\n")[0]
    upgrading = since.partition("\n### Upgrading")[2]
    steps = re.findall(r"^- (.*)", upgrading, re.MULTILINE)
    of_names = sections(upgrading, 4).get("Names that have gone", "")
    openings = re.findall(r"^- \*\*(.*?)\*\*", of_names, re.MULTILINE)

    def is_explained(change):
        owner = set(re.findall(WORD, change.owner)[-1:])
        return any(
            change.name in code_words(text) and owner <= set(re.findall(WORD, text))
            for text in (openings if change.what == GONE else steps)
        )

    return sorted({change for change in changes if not is_explained(change)})


# Python


def python_changes():
    """Compare the two pages of the Python reference with today's modules."""
    for page in ("api", "plugin-api"):
        for name, text in sections(reference(page), 2).items():
            try:
                module = importlib.import_module(name)
            except ModuleNotFoundError:
                yield Change(*name.rpartition(".")[::2])
                continue
            entries = sections(text, 3)
            constants = code_words(text.partition("###")[0])
            for key in sorted({*constants, *entries}):
                if not hasattr(module, key):
                    yield Change(name, key)
                elif key in entries:
                    yield from entry_changes(f"{name}.{key}", getattr(module, key), entries[key])


def entry_changes(owner, value, text):
    head, *methods = blocks(text, "py")
    if not head.startswith("class "):
        yield from signature_changes(owner, value, head)
        return
    yield from (
        Change(owner, field)
        for field in re.findall(r"^    (\w+):", head, re.MULTILINE)
        if not has_member(value, field)
    )
    for code in methods:
        name = re.match(r"\w+\.?(\w*)", code)[1]
        if not name:
            yield from signature_changes(owner, value, code)
        elif not has_member(value, name):
            yield Change(owner, name)
        elif re.match(r"[\w.]+\(", code):
            yield from signature_changes(f"{owner}.{name}", getattr(value, name), code)
    if not issubclass(value, lmloom.Part) and "# required" not in text:
        return  # Programs get its instances from lmloom, and write no subclass.
    for name in getattr(value, "__abstractmethods__", ()):
        is_shown_property = f".{name}: " in reference("plugin-api")  # These have no such mark.
        if name not in required_methods() and not is_shown_property:
            yield Change(owner, name, "is now required")


def required_methods():
    pattern = r"\w+\.(\w+)[(:].*# required"
    matches = (re.match(pattern, code, re.DOTALL) for code in blocks(reference("plugin-api"), "py"))
    return {match[1] for match in matches if match}


def has_member(cls, name):
    """Whether the class has it, declares it, or gives it to its instances."""
    if hasattr(cls, name) or any(name in inspect.get_annotations(base) for base in cls.__mro__):
        return True
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lmloom")]
    return any(re.search(rf"self\.{name}\b[^=\n(]* = ", inspect.getsource(base)) for base in ours)


def signature_changes(owner, function, code):
    """What would break a call that follows the signature in `code`."""
    arguments = re.fullmatch(r"[\w.]+(\(.*\))( -> .*?)?(  # required)?\n", code, re.DOTALL)[1]
    shown = ast.parse(f"def f{arguments}: ...").body[0].args
    by_place = [argument.arg for argument in shown.posonlyargs + shown.args]
    defaults = dict(zip(reversed(by_place), reversed(shown.defaults), strict=False))
    keywords = [argument.arg for argument in shown.kwonlyargs]
    defaults |= dict(zip(keywords, shown.kw_defaults, strict=True))

    now = dict(inspect.signature(function).parameters)
    now.pop("self", None)
    places = [name for name, found in now.items() if found.kind <= found.POSITIONAL_OR_KEYWORD]
    for name in by_place + keywords:
        default = defaults.get(name)
        if name not in now:
            yield Change(owner, name)
        elif name in by_place and name not in places[by_place.index(name) :][:1]:
            yield Change(owner, name, "has another place")
        elif isinstance(default, ast.Constant) and default.value != now[name].default:
            yield Change(owner, name, "has another default")
    for name, found in now.items():
        is_variadic = found.kind in (found.VAR_POSITIONAL, found.VAR_KEYWORD)
        was_required = name in by_place + keywords and defaults.get(name) is None
        if found.default is found.empty and not is_variadic and not was_required:
            yield Change(owner, name, "is now required")


def mention_changes():
    """Look up each name such as `lmloom.train` or `layout.pick` that a written page has."""
    text = "\n".join(written_pages())
    modules = r"lmloom(?:_[a-z]+|\.testing|\.cli)?"
    for module, name in set(re.findall(rf"(?<![\w./])({modules})\.(\w+)", text)):
        is_ours = module == "lmloom" or importlib.util.find_spec(module)
        if is_ours and not hasattr(importlib.import_module(module), name):
            yield Change(module, name)
    keys = {("tokenizer", "from"), *spec_keys(reference("spec-keys"))}
    for variable, name in set(re.findall(rf"(?<![\w./-])({'|'.join(VARIABLES)})\.(\w+)", text)):
        is_file = name in ("toml", "json", "safetensors", "gguf", "model", "txt", "md")
        is_key = (variable, name) in keys
        cls = VARIABLES[variable]
        if not is_file and not is_key and not has_member(getattr(lmloom, cls), name):
            yield Change(f"lmloom.{cls}", name)


def word_changes():
    """The names in code font that the release's source had, and that today's has nowhere.

    This is a coarse net for what has no table, such as hooks, variables and the files of a run.
    """
    paths = [*ROOT.glob("core/src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]
    # The migrations know the names that are gone.
    today = [path.read_text("utf-8") for path in paths if path.stem != "migrations"]
    then = [text for path, text in release().items() if re.match(r"(core|plugins)/.*\.py$", path)]
    lost = set(re.findall(r"\w+", "\n".join(then))) - set(re.findall(r"\w+", "\n".join(today)))
    names = {word for word in lost if "_" in word}  # Plain words also occur in prose.
    return [Change("", word) for page in written_pages() for word in code_words(page) & names]


# Specs and commands


def generator(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "docs")
        return importlib.import_module(f"generators.{name}")


def option_changes(owner, shown, now):
    """Compare two tables whose rows have an option's name, its default and what it takes."""
    options = {name.strip("`[]"): cells for name, *cells in now}
    for label, *cells in shown:
        name = label.strip("`[]")
        if name not in options:
            yield Change(owner, name)
        elif len(cells) > 1:
            (default, takes), (new_default, new_takes) = cells[:2], options[name][:2]
            if default != "required" and not is_same_default(default, new_default):
                yield Change(owner, name, "has another default")
            if "lmloom list" not in new_takes:  # If it is, the words are parts, checked as such.
                words = set(re.findall(r'"(.*?)"', takes)) - set(re.findall(r'"(.*?)"', new_takes))
                yield from (Change(f"{owner}.{name}", word) for word in words)


def is_same_default(shown, now):
    """A part may have become a table with its name as `type`, and its options may differ."""
    names = [re.match(r'`\{?(?:"type": )?"([\w-]+)"', default) for default in (shown, now)]
    return names[0][1] == names[1][1] if all(names) else shown == now


def spec_keys(page):
    tables = sections(page, 2).items()
    return {(table, row[0].strip("`")) for table, text in tables for row in rows(text)}


def spec_changes():
    """Compare the keys of a spec, and each part's options, with what would be generated today."""
    options = generator("options")
    today = sections("\n".join(options.spec_keys()), 2)
    for table, text in sections(reference("spec-keys"), 2).items():
        owner = table.replace("The top level", "spec")
        yield from option_changes(owner, rows(text), rows(today.get(table, "")))
    installed = {(part["kind"], part["name"]) for part in lmloom.list_parts()}
    for kind, parts in sections(reference("parts"), 2).items():
        for name, text in sections(parts, 3).items():
            if (kind, name) not in installed:
                yield Change(kind, name)
                continue
            now = options.option_table(lmloom.describe(kind, name)["options"])
            yield from option_changes(f"{kind} {name}", rows(text), rows("\n".join(now)))


def command_changes():
    """Compare each command's flags and arguments with what would be generated today."""

    def labels(text):
        words = (word for row in rows(text) for word in re.findall(WORD, row[0]))
        usage = re.findall(r"\b[A-Z]+\b", blocks(text, "text")[0])
        return {*usage, *(word for word in words if word.startswith("-"))}

    today = sections("\n".join(generator("commands").page()), 3)
    for command, text in sections(reference("commands"), 3).items():
        if command not in today:
            yield Change("lmloom", command.split()[-1])
        else:
            lost = labels(text) - labels(today[command])
            yield from (Change(f"lmloom {command}", label) for label in lost)


# JSON


def shown_fields():
    """The fields that the manual gives for each command's JSON, and for `read_run`."""
    output = sections(reference("output"), 2)
    cells = {
        command.strip("`"): text for command, text in rows(output["The fields of each command"])
    }
    cells["eval"] = " ".join(row[0] for row in rows(output["Metrics of eval"]))
    cells["eval"] += "`masked_tokens` `pseudo_perplexity`"  # The page has these in a sentence.
    cells["sweep"] = cells["sweep"].replace("`compare`", "")
    for command in ("compare", "trial"):
        cells[command] += " ".join(cell for row in rows(output[command]) for cell in row)
    for row in rows(release()["docs/guides/tasks.md"]):
        if len(row) == 4 and row[1] in ("`table`", "`conll`", "`pairs`"):
            cells["eval"] += row[2]
            cells["predict"] += row[3]
    for row in rows(sections(release()["docs/guides/evaluation.md"], 2)["Diagnostics"]):
        cells["inspect"] += row[2]
    of_runs = rows(reference("run-folder"))
    cells["read_run"] = " ".join(row[0] for row in of_runs if "." not in row[0])

    def fields(text):
        """The values that a field may have are in brackets after it."""
        return set(re.findall(r"`([a-z_]+)`", re.sub(r"\(.*?\)", "", text)))

    return {command: fields(text) for command, text in cells.items()}


def keys_within(value):
    if isinstance(value, dict):
        return set(value) | keys_within(list(value.values()))
    if isinstance(value, list | tuple):
        return {key for item in value for key in keys_within(item)}
    return set()


def field_changes(command, outputs):
    """The fields of a command that are nowhere in its `outputs`."""
    return [Change(command, name) for name in shown_fields()[command] - keys_within(outputs)]


def assert_explained(changes):
    found = unexplained(changes, (ROOT / "CHANGELOG.md").read_text("utf-8"))
    listed = "".join(f"\n  {owner}: {name} {what}" for owner, name, what in found)
    assert not found, f"restore these, or give each an upgrade step in CHANGELOG.md:{listed}"
