"""The names that are public on purpose, with their signatures and docstrings.

They are each module's `__all__`, and of a class its fields and those methods that are required or
have a docstring. The options of a spec are left to the pages about specs.
"""

import ast
import importlib
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

FOR_USERS = ("lmloom", "lmloom_analysis", "lmloom_scoring", "lmloom_harness", "lmloom_huggingface")
FOR_PLUGINS = (
    "lmloom",
    "lmloom.testing",
    "lmloom.cli",
    "lmloom_data",
    "lmloom_transformer",
    "lmloom_huggingface",
)
# The other public names of these two modules are for plugin authors.
USERS_NAMES = {
    "lmloom": [
        "train", "load", "build", "check", "cost", "init", "load_tokenizer", "read_run", "get",
        "list_parts", "list_plugins", "describe", "schema", "new_plugin", "Model", "Score",
        "Generation", "Engine", "Request", "Example", "Conversation", "Batch", "Loss",
        "LmloomError", "SpecError", "Diverged", "Interrupted",
    ],
    "lmloom_huggingface": ["export"],
}  # fmt: skip
MADE_BY_CALLERS = ("Engine", "Frontier", "HarnessModel")
WIDEST = 88


def for_users() -> Iterator[str]:
    yield "# Python API\n"
    yield "[Use lmloom from Python](../guides/python.md) shows these at work."
    yield "[Plugin API](plugin-api.md) has the names that only a plugin needs.\n"
    yield from modules(FOR_USERS, lambda module: USERS_NAMES.get(module.__name__, module.__all__))


def for_plugins() -> Iterator[str]:
    def names(module: Any) -> list[str]:
        return [name for name in module.__all__ if name not in USERS_NAMES.get(module.__name__, ())]

    yield "# Plugin API\n"
    yield "[Plugins](../plugins/README.md) has examples, and [Laws](laws.md) what each must keep."
    yield "A part's options are its attributes too. [Spec keys](spec-keys.md) and [Parts](parts.md)"
    yield "explain them. A name that the manual does not show is internal, and may change.\n"
    yield from modules(FOR_PLUGINS, names)


def modules(names: tuple[str, ...], chosen: Callable[[Any], list[str]]) -> Iterator[str]:
    for module in map(importlib.import_module, names):
        yield f"## {module.__name__}\n"
        values = {name: getattr(module, name) for name in chosen(module)}
        defined = {name: value for name, value in values.items() if has_source(value)}
        if others := [f"`{name}`" for name in values if name not in defined]:
            yield f"Its constants and type aliases are {', '.join(others)}.\n"
        for name, value in defined.items():
            yield f"### `{name}`\n"
            yield from entry(value)


def has_source(value: Any) -> bool:
    is_code = inspect.isclass(value) or inspect.isfunction(value)
    return is_code and value.__module__.startswith("lmloom")


def entry(value: Any) -> Iterator[str]:
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    if isinstance(node, ast.FunctionDef):
        yield from described(signature(node, node.name), node)
        return
    bases = ", ".join(base.__name__ for base in value.__bases__ if base is not object)
    head = f"class {node.name}({bases})" if bases else f"class {node.name}"
    yield from described("\n    ".join([head, *fields(node)]), node)
    for method in node.body:
        if not isinstance(method, ast.FunctionDef):
            continue
        if method.name == "__init__" and node.name in MADE_BY_CALLERS:
            yield from described(signature(method, node.name), method)
        elif is_public(method):
            yield from described(signature(method, f"{node.name}.{method.name}"), method)


def decorators(function: ast.FunctionDef) -> set[str]:
    return {ast.unparse(decorator).rpartition(".")[2] for decorator in function.decorator_list}


def is_public(method: ast.FunctionDef) -> bool:
    if method.name.startswith("_") and method.name != "__call__":
        return False
    return bool(ast.get_docstring(method)) or "abstractmethod" in decorators(method)


def fields(node: ast.ClassDef) -> Iterator[str]:
    """Yield each field that is no option, after its docstring as a comment."""
    for field, following in itertools.pairwise([*node.body, None]):
        if not isinstance(field, ast.AnnAssign) or field.target.id.startswith("_"):
            continue
        if isinstance(field.value, ast.Call) and "option" in ast.unparse(field.value.func):
            continue
        if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
            note = " ".join(following.value.value.split())
            yield from (f"# {line}" for line in textwrap.wrap(note, WIDEST - len("    # ")))
        yield f"{field.target.id}: {ast.unparse(field.annotation)}"


def signature(node: ast.FunctionDef, name: str) -> str:
    returns = ast.unparse(node.returns) if node.returns else "None"
    mark = "  # required" if "abstractmethod" in decorators(node) else ""
    if decorators(node) & {"property", "cached_property"}:
        return f"{name}: {returns}{mark}"
    arguments = [text for text in split(node.args) if not text.startswith(("self", "cls", "_"))]
    end = mark if returns == "None" else f" -> {returns}{mark}"
    line = f"{name}({', '.join(arguments)}){end}"
    if len(line) <= WIDEST:
        return line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f"){end}"])


def split(arguments: ast.arguments) -> Iterator[str]:
    """Yield the text of each argument. A comma inside brackets belongs to one argument."""
    pieces: list[str] = []
    for piece in filter(None, ast.unparse(arguments).split(", ")):
        pieces.append(piece)
        text = ", ".join(pieces)
        if sum(map(text.count, "([{")) == sum(map(text.count, ")]}")):
            yield text.replace("=", " = ", 1)
            pieces.clear()


def described(code: str, node: ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    yield f"```py\n{code}\n```\n"
    if docstring := ast.get_docstring(node):
        yield f"{docstring}\n"
