"""A hash of the user's code behind a part, be it in a plugin, a script or a notebook's cell.

It follows what is loaded, and needs no source file: from a class to its bases and methods, and
from a function to the variables, functions, classes and modules that it names. It stops at lmloom
and at installed libraries. Comments, docstrings and code that is never reached do not count. Nor
does a variable that this code writes to, such as a cache.
"""

import argparse
import collections
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import attrs

from lmloom._interfaces.part import Part
from lmloom._registry.discovery import catalog

ALLOW_CODE_CHANGE = "LMLOOM_ALLOW_CODE_CHANGE"
"""The variable behind `--allow-code-change`, which so reaches every model that a command opens."""

PYTHON = f"{sys.implementation.cache_tag}:"
"""Begins each hash. Another version of Python compiles the same source to other bytecode."""

_PLAIN = str | bytes | int | float | complex | None
_VARIABLES = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_ITEM_WRITES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_MUTATORS = {
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popleft",
    "remove", "setdefault", "update", "add_", "copy_", "lerp_", "mul_", "zero_",
}  # fmt: skip
_GENERATED = {
    "__eq__", "__ne__", "__hash__", "__repr__", "__setattr__", "__delattr__", "__getstate__",
    "__setstate__", "__replace__", "__annotate__", "__annotate_func__", "_abc_impl",
    "_backward_cls",
}  # fmt: skip


def code_hash(*parts: Part) -> str | None:
    """Hash the parts' classes and any functions that they hold, if the user wrote any of it."""
    roots: list[Any] = []
    for part in parts:
        fields = getattr(part, "__attrs_attrs__", ())
        values = (getattr(part, field.name, None) for field in fields if field.init)
        roots += [type(part), *(v for v in values if callable(v) and not isinstance(v, Part))]
    walk = _Walk({plugin.package: plugin.is_ours for plugin in catalog().plugins})
    if not any(walk.is_users(inspect.unwrap(root)) for root in roots):
        return None
    walk.digest(roots)  # The first pass finds out which variables are written to.
    return PYTHON + walk.digest(roots)


@attrs.define
class _Walk:
    """`packages` says of each plugin's whether it comes with lmloom.

    `written` has the names of the variables that the code changes, and ".name" for an attribute.
    """

    packages: Mapping[str, bool]
    written: set[str] = attrs.Factory(set)

    def digest(self, roots: Iterable[object]) -> str:
        digest, queue = hashlib.sha256(), collections.deque(roots)
        seen: dict[int, tuple[int, object]] = {}  # It holds each, so that no id is used again.
        while queue:
            if isinstance(value := queue.popleft(), _PLAIN):
                digest.update(value if isinstance(value, bytes) else ascii(value).encode())
            elif id(value) in seen and not isinstance(value, tuple | frozenset):
                digest.update(b"#%d" % seen[id(value)][0])
            else:
                if not isinstance(value, tuple | frozenset):
                    seen[id(value)] = len(seen), value
                contents = [*self._contents(value)]
                queue += contents
                digest.update(b"(%d)" % len(contents))
            digest.update(b"\0")
        return digest.hexdigest()

    def is_users(self, value: Any) -> bool:
        if isinstance(value, ModuleType):
            return not self._is_library(value.__name__)
        if isinstance(value, FunctionType):
            return not self._is_library(value.__globals__.get("__name__", ""))
        if isinstance(value, type):  # `type(name, bases, {})` may give a class the module "abc".
            return value.__module__ == "abc" or not self._is_library(value.__module__)
        return isinstance(value, functools.partial | MethodType) or self.is_users(type(value))

    def _is_library(self, module: str) -> bool:
        if (package := module.partition(".")[0]) in self.packages:
            return self.packages[package]
        return package == "lmloom" or _is_installed(package)

    def _contents(self, value: Any) -> Iterable[object]:
        """All that tells `value` from another."""
        if isinstance(value, type | FunctionType | ModuleType) and not self.is_users(value):
            return [value.__name__, vars(value).get("__wrapped__") if callable(value) else None]
        if isinstance(value, type):
            fields = getattr(value, "__attrs_attrs__", ())
            options = [(field.name, field.default, field.converter) for field in fields]
            return [value.__bases__, options, *self._constants(_own_attributes(value), ".")]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return self._module(value, vars(value))
        if isinstance(value, dict):
            return [*value.items()]
        if isinstance(value, set | frozenset):
            return sorted(value, key=_printed)
        if isinstance(value, tuple | list | collections.deque):
            return value
        return self._instance(value)

    def _instance(self, value: Any) -> Iterable[object]:
        for wrapper, names in (
            (functools.partial, ("func", "args", "keywords")),
            (MethodType, ("__func__", "__self__")),
            (property, ("fget",)),
            (functools.cached_property, ("func",)),
            (type(attrs.Factory(list)), ("factory",)),
        ):
            if isinstance(value, wrapper):
                return [getattr(value, name) for name in names]
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if isinstance(function := getattr(value, "fn", None), FunctionType):  # A Triton kernel.
            return [function]
        if hasattr(value, "__array__"):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                array = value.detach().cpu().double() if hasattr(value, "detach") else value
                array = array.numpy() if hasattr(array, "numpy") else array.__array__()
                return [array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()]
        is_record = isinstance(value, SimpleNamespace | argparse.Namespace | Part)
        if is_record or hasattr(value, "named_parameters") or self.is_users(type(value)):
            state: Any = object.__getstate__(value)
            tables = filter(None, state if isinstance(state, tuple) else [state])
            own = {k: v for table in tables for k, v in table.items() if "cached_hash" not in k}
            return [type(value), *self._constants(own, ".")]
        return [_printed(value)]

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, namespace = function.__code__, function.__globals__
        steps = [*_instructions(code)]
        self.written.update(_written_names(steps, code.co_freevars))
        names = {step.argval for step in steps if step.opname in _VARIABLES}
        variables = {
            name: namespace[name] for name in names - {*code.co_freevars} if name in namespace
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                variables[name] = cell.cell_contents
        variables |= self._imports(steps, namespace.get("__package__"))
        yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        yield "\n".join(map(_spelled, steps))
        yield function.__defaults__, function.__kwdefaults__, vars(function).get("__wrapped__")
        named = {step.argval for step in steps if isinstance(step.argval, str)}
        for name, value in self._constants(variables, ""):
            is_module = isinstance(value, ModuleType) and self.is_users(value)
            is_whole = not is_module or "getattr" in named
            yield name, value if is_whole else self._module(value, named)

    def _module(self, module: ModuleType, names: Iterable[str]) -> list[object]:
        """List the variables of these names in a module and in its submodules."""
        found: list[object] = []
        modules = [module]
        for current in modules:
            own = {name: vars(current)[name] for name in names if name in vars(current)}
            for name, value in self._constants(own, "."):
                if not isinstance(value, ModuleType):
                    found.append((name, value))
                elif self.is_users(value) and value not in modules:
                    modules.append(value)
        return found

    def _imports(self, steps: list[dis.Instruction], package: str | None) -> dict[str, ModuleType]:
        """The user's modules that a function imports only once it is called."""
        found = {}
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = (earlier.argval for earlier in steps[index - 2 : index])
                with contextlib.suppress(ImportError):
                    name = importlib.util.resolve_name("." * level + step.argval, package)
                    if not self._is_library(name):
                        __import__(name, fromlist=members)
                        found[f"import {index}"] = sys.modules[name]
        return found

    def _constants(self, variables: Mapping[str, Any], prefix: str) -> list[tuple[str, Any]]:
        return [
            (name, value)
            for name, value in sorted(variables.items())
            if (callable(value) or not (name.startswith("__") or prefix + name in self.written))
        ]


@functools.cache
def _is_installed(package: str) -> bool:
    """Whether it belongs to Python or was copied into the environment, and so is not edited."""
    if package in ("", "__main__"):
        return False
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    folders = {folder for place in places for folder in Path(place).parts}
    if package in sys.stdlib_module_names or folders & {"site-packages", "dist-packages"}:
        return True
    return bool(spec and spec.origin and _is_recorded(Path(spec.origin)))


def _is_recorded(file: Path) -> bool:
    """Whether an installer has put a package's file there, as `pip install --target` does."""
    root = file.parents[file.stem == "__init__"]
    line = f"{file.relative_to(root).as_posix()},"
    records = (path.read_text("utf-8") for path in root.glob("*.dist-info/RECORD"))
    return any(f"\n{line}" in f"\n{record}" for record in records)


def _own_attributes(cls: type) -> dict[str, Any]:
    """The attributes that a class's author wrote, and not Python, attrs or torch."""
    inherited = [_unhooked(getattr(base, "step", None)) for base in cls.__bases__]
    own = {name: _unhooked(value) for name, value in vars(cls).items()}
    if any(own.get("step") is step for step in inherited):
        own.pop("step", None)
    is_attrs_init = "__attrs_attrs__" in own and "__attrs_init__" not in own
    generated = {*_GENERATED, "__init__" if is_attrs_init else "__attrs_init__"}
    return {
        name: value
        for name, value in own.items()
        if (isinstance(value, FunctionType) or not name.startswith("__"))
        and not (name in generated or inspect.ismemberdescriptor(value))
    }


def _unhooked(value: Any) -> Any:
    """Unwrap the `step` of an optimizer's class, which torch wraps on making the first instance."""
    is_hooked = isinstance(value, FunctionType) and "hooked" in vars(value)
    return value.__wrapped__ if is_hooked else value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of some code, and of the functions and comprehensions inside it."""
    for step in dis.get_instructions(code):
        if step.opname not in ("NOP", "EXTENDED_ARG"):
            yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)


def _spelled(step: dis.Instruction) -> str:
    if isinstance(argument := step.argval, CodeType):
        argument = argument.co_varnames
    elif isinstance(argument, frozenset):
        argument = sorted(map(repr, argument))
    return f"{step.opname} {argument!r}"


def _written_names(steps: list[dis.Instruction], nonlocals: Container[str]) -> Iterator[str]:
    """Yield the names of the variables and attributes that some instructions change.

    In `a.b[key] = x` and `a.b.append(x)`, the load of `a.b` starts where the write does.
    """
    last_loaded: dict[object, str] = {}
    shared: set[object] = set()  # where an expression starts with a global or a class
    for step in steps:
        place = step.positions and (step.positions.lineno, step.positions.col_offset)
        kind, name = step.opname, step.argval
        if kind in _ITEM_WRITES or (kind in _ATTRIBUTES and name in _MUTATORS):
            yield last_loaded.get(place, "")
        elif kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in nonlocals):
            yield name
        elif kind == "STORE_ATTR" and place in shared:
            yield f".{name}"
        elif kind in _ATTRIBUTES:
            last_loaded[place] = f".{name}"
        elif (kind in _VARIABLES and name != "self") or (
            kind.startswith("LOAD_F") and name == "cls"
        ):
            last_loaded[place] = name
            shared.add(place)


def _printed(value: object) -> str:
    """Its `repr`, unless that says where it lies or how far it has been used."""
    if isinstance(value, os.PathLike):
        return Path(value).name
    text = "" if isinstance(value, Iterator) else repr(value)
    return text if text and " at 0x" not in text else type(value).__name__
