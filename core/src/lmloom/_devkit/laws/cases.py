"""From a plugin to its cases: each part, with each flag and choice, under each law."""

import contextlib
import difflib
import textwrap
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import attrs
import torch

import lmloom
from lmloom._devkit.laws.adapters import AdapterBench
from lmloom._devkit.laws.embeddings import EmbeddingBench
from lmloom._devkit.laws.encoders import EncoderBench
from lmloom._devkit.laws.heads import HeadBench
from lmloom._devkit.laws.kernels import KernelsBench
from lmloom._devkit.laws.law import Law, Unchecked, Violation, law, require
from lmloom._devkit.laws.loaders import LoaderBench
from lmloom._devkit.laws.objectives import ObjectiveBench
from lmloom._devkit.laws.optimizers import OptimizerBench
from lmloom._devkit.laws.parts import Bench
from lmloom._devkit.laws.processors import ProcessorBench
from lmloom._devkit.laws.projections import ProjectionBench
from lmloom._devkit.laws.regularizers import RegularizerBench
from lmloom._devkit.laws.tokenizers import TokenizerBench
from lmloom._devkit.laws.variations import hosts_of, variations
from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.part import Part
from lmloom._registry.catalog import Entry
from lmloom._registry.discovery import catalog
from lmloom._runtime.devices import default_modes, pick_device, seeded

Subject = str | Part | type[Part]

BENCHES: dict[str, type[Bench]] = {
    "tokenizer": TokenizerBench,
    "encoder": EncoderBench,
    "projection": ProjectionBench,
    "objective": ObjectiveBench,
    "regularizer": RegularizerBench,
    "optimizer": OptimizerBench,
    "head": HeadBench,
    "loader": LoaderBench,
    "adapter": AdapterBench,
    "embedding": EmbeddingBench,
    "processor": ProcessorBench,
    "kernels": KernelsBench,
}


@attrs.frozen(kw_only=True)
class Outcome:
    """`detail` is the counter-example of a failure, or the reason for an exemption."""

    part: str
    law: str
    state: Literal["passed", "exempt", "failed"]
    detail: str = ""
    statement: str
    look_at: str

    def __str__(self) -> str:
        if self.state != "failed":
            return f'{self.part}, law "{self.law}": {self.state}. {self.detail}'.rstrip()
        body = f"{self.statement}\nCounter-example: {self.detail}\nLook at: {self.look_at}."
        return f'{self.part} breaks the law "{self.law}"\n{textwrap.indent(body, "  ")}'


def distinct(failures: Iterable[Outcome]) -> Iterator[Outcome]:
    """One fault may break many laws in one way, and then the first says it all."""
    seen = set()
    for failure in failures:
        if failure.detail not in seen:
            seen.add(failure.detail)
            yield failure


@attrs.frozen
class Case:
    label: str
    law: Law
    bench: Any
    exemption: str | None = None

    def run(self) -> Outcome:
        law = self.law
        outcome = Outcome(
            part=self.label,
            law=law.name,
            state="passed",
            statement=law.statement,
            look_at=law.look_at,
        )
        if self.exemption:
            return attrs.evolve(outcome, state="exempt", detail=self.exemption)
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                seeded(0, pick_device("auto")),
                default_modes(),
            ):
                law.check(self.bench)
        except Unchecked as reason:
            return attrs.evolve(outcome, state="exempt", detail=str(reason))
        except Violation as violation:
            return attrs.evolve(outcome, state="failed", detail=str(violation))
        except Exception as error:
            return attrs.evolve(outcome, state="failed", detail=_raised(error))
        return outcome


def _raised(error: BaseException) -> str:
    """The error, and the last line on the way to it that is not lmloom's or torch's."""
    libraries = [Path(str(module.__file__)).parent for module in (lmloom, torch, contextlib)]
    cause = error.__cause__ or error
    frames = [
        f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
        for frame in traceback.extract_tb(cause.__traceback__)
        if frame.line
        and Path(frame.filename).parent != libraries[2]
        and not any(map(Path(frame.filename).is_relative_to, libraries[:2]))
    ]
    return f"it raises {type(cause).__name__}: {cause}{''.join(frames[-1:])}"


@law('the entry\'s "module:Class", and `law_examples`, which must give any required options')
def loads(error: BaseException) -> None:
    """It can be imported and made, and each exemption names a law and gives a reason."""
    raise error


@law("the last lines of that traceback")
def registers(error: BaseException) -> None:
    """It can be imported, and its hook adds its parts."""
    raise error


def cases(subject: Subject) -> list[Case]:
    if not isinstance(subject, str):
        name = (subject if isinstance(subject, type) else type(subject)).__name__
        return _of_part(f"{subject.kind} {name}", subject)
    known = catalog()
    plugins = [p for p in known.plugins if subject in (p.name, p.distribution)]
    if not plugins:
        advice = "Give the name of its entry point, after `pip install -e` of its folder."
        if not Path(subject).exists():
            advice = suggest(subject, [plugin.name for plugin in known.plugins])
        raise LmloomError(f'no plugin named "{subject}" is installed or in registry.toml. {advice}')
    found = [
        Case(f"plugin {p.name}", registers, Violation(p.traceback)) for p in plugins if p.traceback
    ]
    for entry in (entry for entry in known.entries if entry.plugin in plugins):
        found += _of_part(f"{entry.kind} {entry.name}", entry)
    if not found:
        raise LmloomError(f'the plugin "{subject}" is disabled, or adds no part')
    return found


def _of_part(label: str, subject: Entry | Part | type[Part]) -> list[Case]:
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = subject.load() if isinstance(subject, Entry) else subject
            examples = list(loaded.law_examples()) if isinstance(loaded, type) else [loaded]
            require(examples, "`law_examples` gives none")
            return [
                case
                for number, example in enumerate(examples, 1)
                for case in _of_example(label + f" #{number}" * (len(examples) > 1), example)
            ]
    except Exception as error:
        return [Case(label, loads, error)]


def _of_example(label: str, example: Part) -> Iterator[Case]:
    trials = [("", example), *variations(example)]
    benches = [(note, part, _bench(part)) for note, part in trials]
    if not (hosts := list(hosts_of(example.kind, BENCHES))):
        _refuse_misspelt(example.kind)
    for interface, around in hosts:  # Its kind has no laws, so it answers to theirs.
        host, bearing = around(example), getattr(interface, "law_variations", None)
        name = f" in {catalog().name_of(type(host))}"
        hosted = [(note, part, around(part)) for note, part in trials]
        hosted += [(note, example, other) for note, other in variations(host, bearing)]
        benches += [(name + note, part, _bench(whole)) for note, part, whole in hosted]
    names = {law.name for *_, bench in benches for law in bench.all_laws()}
    for note, part, bench in benches:
        exemptions = {**bench.part.law_exemptions(), **part.law_exemptions()}  # a host's too
        for name, reason in exemptions.items():
            require(name in names, f'there is no law "{name}". {suggest(name, names)}')
            require(str(reason or "").strip(), f'the exemption from "{name}" gives no reason')
        if not ("=" in note and bench.refused()):
            for each in (each for each in bench.all_laws() if each.applies(bench)):
                yield Case(label + note, each, bench, exemptions.get(each.name))


def _refuse_misspelt(kind: str) -> None:
    """A kind that no part takes may be a new one, unless it is nearly one that there is."""
    others = {entry.kind for entry in catalog().entries} - {kind}
    for near in difflib.get_close_matches(kind, others, n=1, cutoff=0.9):
        taken = near in BENCHES or any(hosts_of(near, BENCHES))
        require(kind in BENCHES or not taken, f'no part takes a "{kind}". Did you mean "{near}"?')


def _bench(part: Part) -> Bench:
    bench = BENCHES.get(part.kind, Bench)(part)
    return bench if bench.laws_apply() else Bench(part)
