"""The laws of every part, whatever its kind."""

import inspect
import tomllib

import attrs

from lmloom._config.resolve import RawSpec
from lmloom._config.serialize import as_table, as_toml, refuse_if_unwritable
from lmloom._devkit.laws.law import Law, law, require
from lmloom._interfaces.part import Part, values_of
from lmloom._interfaces.spec import parts_of
from lmloom._toml import Layer, Origins


@attrs.define
class Bench:
    """Holds `part` to the laws that are its methods."""

    part: Part

    @classmethod
    def laws(cls) -> list[Law]:
        members = (each for base in reversed(cls.__mro__) for each in vars(base).values())
        return [member for member in members if isinstance(member, Law)]

    def all_laws(self) -> list[Law]:
        """With those that the part brings along."""
        own = (Law.of(check, type(self.part).__name__) for check in self.part.law_checks())
        return [*self.laws(), *own]

    def laws_apply(self) -> bool:
        """False leaves it the laws of every part alone."""
        return True

    def refused(self) -> bool:
        """Whether the part declines its surroundings, as it may with some of its options."""
        return False

    @law("the class's docstring, which `lmloom describe` shows")
    def documented(self) -> None:
        """It says what it is."""
        cls = type(self.part)
        require(inspect.cleandoc(cls.__doc__ or ""), f"{cls.__name__} has no docstring of its own")

    @law("the class, which must be @attrs.frozen, and the annotations and converters of its fields")
    def options(self) -> None:
        """Its options come back the same from a trip through a spec file."""
        refuse_if_unwritable(self.part)
        text = as_toml({"part": as_table(self.part)})
        classes = {(p.kind, as_table(p)["type"]): type(p) for _, p in parts_of(self.part)}
        raw = RawSpec(
            Origins([Layer("its spec", tomllib.loads(text))]), lambda *name: classes[name]
        )
        back = raw.read(type(self.part), "part")
        for name, value in values_of(self.part).items():
            found = values_of(back)[name]
            same = found == value or (
                isinstance(value, Part) and as_table(found) == as_table(value)
            )
            require(same, f"{name} = {value!r} comes back as {found!r}")
