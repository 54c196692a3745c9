"""Every public name, with its signature and docstring as the source has them."""

import ast
import importlib
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

FOR_USERS = ("lmloom", "lmloom_analysis", "lmloom_scoring", "lmloom_harness", "lmloom_huggingface")
FOR_PLUGINS = (
    "lmloom", "lmloom.testing", "lmloom.cli", "lmloom_transformer",
    "lmloom_huggingface",
)  # fmt: skip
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
    yield "[Plugins](../plugins/README.md) explains each interface, with an example and its laws.\n"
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
        yield from described(signature(node, node.name), ast.get_docstring(node))
        return
    bases = ", ".join(base.__name__ for base in value.__bases__ if base is not object)
    head = f"class {node.name}{f'({bases})' * bool(bases)}"
    yield from described("\n    ".join([head, *fields(node)]), ast.get_docstring(node))
    for method in node.body:
        marks = [ast.unparse(each) for each in getattr(method, "decorator_list", ())]
        if isinstance(method, ast.FunctionDef) and "overload" not in marks:
            if method.name == "__init__" and node.name in MADE_BY_CALLERS:
                yield from described(signature(method, node.name), ast.get_docstring(method))
            elif method.name == "__call__" or not method.name.startswith("_"):
                text = signature(method, f"{node.name}.{method.name}", marks)
                yield from described(text, ast.get_docstring(method))


def fields(node: ast.ClassDef) -> Iterator[str]:
    """Each with its help or its docstring as a comment."""
    for field, following in itertools.pairwise([*node.body, None]):
        if isinstance(field, ast.AnnAssign) and not (name := field.target.id).startswith("_"):
            is_option = (
                isinstance(field.value, ast.Call) and ast.unparse(field.value.func) == "option"
            )
            note = field.value.args[1] if is_option else getattr(following, "value", None)
            if (is_option or isinstance(following, ast.Expr)) and isinstance(note, ast.Constant):
                yield from (f"# {line}" for line in textwrap.wrap(" ".join(note.value.split()), 80))
            yield f"{name}: {ast.unparse(field.annotation)}"


def signature(node: ast.FunctionDef, name: str, marks: list[str] | tuple[()] = ()) -> str:
    returns = ast.unparse(node.returns) if node.returns else "None"
    if any(mark.endswith("property") for mark in marks):
        return f"{name}: {returns}"
    arguments = [each for each in split(node.args) if not each.startswith(("self", "cls", "_"))]
    end = f" -> {returns}" * (returns != "None") + "  # required" * ("abc.abstractmethod" in marks)
    line = f"{name}({', '.join(arguments)}){end}"
    lines = [f"{name}(", *(f"    {each}," for each in arguments), f"){end}"]
    return line if len(line) <= WIDEST else "\n".join(lines)


def split(arguments: ast.arguments) -> Iterator[str]:
    """A comma inside brackets belongs to one argument."""
    part = ""
    for piece in filter(None, ast.unparse(arguments).split(", ")):
        part += ", " * bool(part) + piece
        if sum(map(part.count, "([{")) == sum(map(part.count, ")]}")):
            yield part.replace("=", " = ", 1)
            part = ""


def described(code: str, docstring: str | None) -> Iterator[str]:
    yield f"```py\n{code}\n```\n"
    yield from [f"{docstring}\n"] if docstring else ()
