"""From a plugin to its cases: each part, with each flag and choice, under each law."""

import collections
import contextlib
import difflib
import functools
import itertools
import textwrap
import traceback
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import attrs
import torch

import lmloom
from lmloom_devkit import activations, drafts, figures, outputs, tokenizers, training
from lmloom_devkit.laws import (
    Bench,
    Law,
    Unchecked,
    Violation,
    best_device,
    law,
    options_of,
    parts_in,
    require,
)
from lmloom_devkit.scaffold import suggest

Outcome = lmloom.testing.Outcome
Subject = str | lmloom.Part | type[lmloom.Part]
Hosts = Callable[[], list[lmloom.Part]]
Place = tuple[type, Callable[[lmloom.Part], Any]]
"""The interface that an option asks for, and a function that builds the host round a part."""

BENCHES: dict[str, type[Bench]] = {
    "tokenizer": tokenizers.TokenizerBench,
    "encoder": activations.EncoderBench,
    "projection": outputs.ProjectionBench,
    "objective": training.ObjectiveBench,
    "regularizer": activations.RegularizerBench,
    "optimizer": training.OptimizerBench,
    "head": outputs.HeadBench,
    "loader": training.LoaderBench,
    "adapter": activations.AdapterBench,
    "embedding": activations.EmbeddingBench,
    "processor": outputs.ProcessorBench,
    "drafter": drafts.DrafterBench,
    "kernels": outputs.KernelsBench,
}


class Laws(lmloom.Part):
    """Does the work of `lmloom.testing` and `lmloom plugin check`."""

    kind = "devkit"

    check_causality = staticmethod(figures.require_causal_model)
    figure_faults = staticmethod(figures.figure_faults)

    def outcomes(self, subject: Subject) -> Iterator[Outcome]:
        return (case.run() for case in cases(subject))

    def check(self, subject: Subject) -> None:
        failures = _distinct_failures(self.outcomes(subject))
        if failures:
            raise AssertionError("\n\n".join(map(str, failures)))

    def tests(self, *subjects: Subject) -> Callable[..., None]:
        import pytest

        @pytest.mark.parametrize("case", cases(*subjects), ids=lambda c: f"{c.label}-{c.law.name}")
        def test_laws(case: Case) -> None:
            outcome = case.run()
            if outcome.state == "exempt":
                pytest.skip(outcome.detail)
            if outcome.state == "failed":
                pytest.fail(str(outcome), pytrace=False)

        return test_laws

    def command(self, plugin: str, as_json: bool) -> bool:
        """Print the outcomes, part by part as they come, and return whether no law failed."""
        write, outcomes = lmloom.cli.write, []
        for part, group in itertools.groupby(self.outcomes(plugin), lambda outcome: outcome.part):
            found = list(group)
            outcomes += found
            if as_json:
                continue
            if kept := ", ".join(outcome.law for outcome in found if outcome.state == "passed"):
                line = f"{part} keeps: {kept}"
                write(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False))
                write("\n")
            write("".join(f"{outcome}\n" for outcome in found if outcome.state == "exempt"))
        failures = _distinct_failures(outcomes)
        if as_json:
            lmloom.cli.write_json({"passed": not failures, "laws": [*map(attrs.asdict, outcomes)]})
            return not failures
        if failures:
            write("".join(f"\n{failure}\n" for failure in failures) + "\n")
        counts = collections.Counter(outcome.state for outcome in outcomes)
        if repeats := counts["failed"] - len(failures):
            noun = "failure" if repeats == 1 else "failures"
            write(f"Not shown: {repeats:,} {noun} with the same counter-examples.\n")
        tally = ", ".join(f"{count} {state}" for state, count in counts.most_common())
        write(f"{len(outcomes):,} {'check' if len(outcomes) == 1 else 'checks'}: {tally}.\n")
        return not failures


def _distinct_failures(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """One fault may break many laws with one counter-example, and then the first says it all."""
    firsts: dict[str, Outcome] = {}
    for outcome in outcomes:
        if outcome.state == "failed":
            firsts.setdefault(outcome.detail, outcome)
    return list(firsts.values())


@attrs.frozen
class Case:
    """One law on one bench. For a part that cannot be loaded, the error stands in for the bench."""

    label: str
    law: Law
    bench: Bench | Exception
    exemption: str | None = None

    def run(self) -> Outcome:
        state, detail = self._checked()
        return Outcome(
            part=self.label,
            law=self.law.name,
            state=state,
            detail=detail,
            statement=self.law.statement,
            look_at=self.law.look_at,
        )

    def _checked(self) -> tuple[Literal["passed", "exempt", "failed"], str]:
        """The outcome depends on none of the caller's modes and random numbers."""
        if self.exemption:
            return "exempt", self.exemption
        device = best_device().type
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.random.fork_rng([] if device == "cpu" else None, device_type=device),
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast("cpu", enabled=False),
                torch.autocast(device, enabled=False),
            ):
                torch.manual_seed(0)
                self.law.check(self.bench)
        except Unchecked as reason:
            return "exempt", str(reason)
        except Violation as violation:
            return "failed", str(violation)
        except Exception as error:
            return "failed", _raised(error.__cause__ or error)
        return "passed", ""


def _raised(error: BaseException) -> str:
    """Give the error, and the last line on the way to it that is not a library's."""
    libraries = [Path(str(module.__file__)).parent for module in (lmloom, torch, figures)]
    place = ""
    for frame in traceback.extract_tb(error.__traceback__):
        path = Path(frame.filename)
        is_pythons = path.parent == Path(contextlib.__file__).parent
        if frame.line and not is_pythons and not any(map(path.is_relative_to, libraries)):
            place = f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return f"it raises {type(error).__name__}: {error}{place}"


@law('the entry\'s "module:Class", and `law_examples`, which must give any required options')
def loads(error: Exception) -> None:
    """It can be imported and made, and each exemption names a law and gives a reason."""
    raise error


@law("the last lines of that traceback")
def registers(error: Exception) -> None:
    """It can be imported, and its hook adds its parts."""
    raise error


# The cases of a plugin, of a part, and of one instance


def cases(*subjects: Subject) -> list[Case]:
    hosts, found = functools.cache(_installed_hosts), []
    for subject in subjects:
        if isinstance(subject, str):
            found += _of_plugin(subject, hosts)
        else:
            name = (subject if isinstance(subject, type) else type(subject)).__name__
            found += _of_part(f"{subject.kind} {name}", subject, hosts)
    return found


def _of_plugin(name: str, hosts: Hosts) -> list[Case]:
    installed = lmloom.list_plugins()
    plugins = [plugin for plugin in installed if name in (plugin["name"], plugin["distribution"])]
    if not plugins:
        advice = suggest(name, [plugin["name"] for plugin in installed])
        if Path(name).exists():
            advice = "Give the name of its entry point, after `pip install -e` of its folder."
        problem = f'no plugin named "{name}" is installed or in registry.toml'
        raise lmloom.LmloomError(f"{problem}. {advice}")
    found = []
    for plugin in plugins:
        if plugin["traceback"]:
            error = Violation(plugin["traceback"])
            found.append(Case(f"plugin {plugin['name']}", registers, error))
        for part in plugin["parts"]:
            found += _of_part(f"{part['kind']} {part['name']}", (plugin, part), hosts)
    if not found:
        raise lmloom.LmloomError(f'the plugin "{name}" is disabled, or adds no part')
    return found


def _load(plugin: dict[str, Any], part: dict[str, str]) -> Any:
    return lmloom.get(part["kind"], f"{plugin['distribution'] or plugin['name']}:{part['name']}")


def _of_part(label: str, subject: Any, hosts: Hosts) -> list[Case]:
    """The `subject` is an instance, a class, or the arguments of `_load`."""
    found: list[Case] = []
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = _load(*subject) if isinstance(subject, tuple) else subject
            examples = [loaded] if isinstance(loaded, lmloom.Part) else list(loaded.law_examples())
            require(examples, "`law_examples` gives none")
            for number, example in enumerate(examples, 1):
                numbered = f"{label} #{number}" if len(examples) > 1 else label
                found += _of_example(numbered, example, hosts)
    except Exception as error:
        return [Case(label, loads, error)]
    return found


def _of_example(label: str, example: lmloom.Part, hosts: Hosts) -> Iterator[Case]:
    varied = [("", example), *_variations(example)]
    trials = [(note, part, _bench(part)) for note, part in varied]
    if example.kind not in BENCHES:  # It answers to the laws of each part that takes one.
        places = _places(hosts(), example.kind)
        if not places:
            _refuse_if_misspelt(example.kind, hosts)
        for interface, around in places:
            host = around(example)
            inside = f" in {lmloom.as_table(host)['type']}"
            trials += [(inside + note, part, _bench(around(part))) for note, part in varied]
            for note, other in _variations(host, getattr(interface, "law_variations", None)):
                trials.append((inside + note, example, _bench(other)))
    laws = {bench: [*bench.laws(), *_own_laws(bench.part)] for _, _, bench in trials}
    names = {law.name for own in laws.values() for law in own}
    for note, part, bench in trials:
        exemptions = {**bench.part.law_exemptions(), **part.law_exemptions()}  # a host's too
        for name, reason in exemptions.items():
            require(name in names, f'there is no law "{name}". {suggest(name, names)}')
            require(str(reason or "").strip(), f'the exemption from "{name}" gives no reason')
        if "=" in note and bench.refused():
            continue
        for rule in laws[bench]:
            if rule.applies is None or rule.applies(bench.part):
                yield Case(label + note, rule, bench, exemptions.get(rule.name))


def _bench(part: lmloom.Part) -> Bench:
    if isinstance(part, lmloom.Head) and not part.size(1):  # With no outputs, it is never trained.
        return Bench(part)
    return BENCHES.get(part.kind, Bench)(part)


def _own_laws(part: lmloom.Part) -> Iterator[Law]:
    """Make laws of a part's `law_checks`."""
    for check in part.law_checks():

        @functools.wraps(check)
        def checked(bench: Bench, check: Callable[[], None] = check) -> None:
            try:
                check()
            except AssertionError as objection:
                raise Violation(str(objection)) from None
            except ModuleNotFoundError as missing:
                raise Unchecked(f"It needs the package {missing.name}.") from None

        yield Law(checked, type(part).__name__)


# The forms in which a part is checked: with other choices, and inside the parts that take it


def _variations(part: Any, only: Collection[Any] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield the part with one flag or one choice changed, wherever that is allowed.

    `only` has the names of the options to change, and pairs of a name and a value to try.
    """
    fields, changes = options_of(type(part)), []
    for name, field in fields.items():
        for arm in _arms(field.type) if only is None or name in only else ():
            if arm is bool or get_origin(arm) is Literal:
                changes += [(name, value) for value in get_args(arm) or (False, True)]
    changes += [pair for pair in only or () if isinstance(pair, tuple) and pair[0] in fields]
    for name, value in changes:
        if value != getattr(part, fields[name].name):
            with contextlib.suppress(ValueError, lmloom.LmloomError):
                changed = attrs.evolve(part, **{fields[name].alias: value})
                yield f" {name}={str(value).lower()}", changed


def _arms(annotation: Any) -> tuple[Any, ...]:
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


def _installed_hosts() -> list[lmloom.Part]:
    """Make an instance of each installed part whose kind has laws."""
    hosts = []
    for plugin in lmloom.list_plugins():
        for part in plugin["parts"]:
            with contextlib.suppress(Exception):  # Another plugin's fault is not this one's.
                if part["kind"] in BENCHES:
                    host = next(iter(_load(plugin, part).law_examples()))
                    list(parts_in(host))  # Its annotations may be wrong too.
                    hosts.append(host)
    return hosts


def _places(hosts: Iterable[lmloom.Part], kind: str) -> list[Place]:
    """Find each option that takes this kind of part, however deep it lies in a host."""
    places: list[Place] = []
    for host in hosts:
        for field in options_of(type(host)).values():
            arms, value = _arms(field.type), getattr(host, field.name)
            items = [get_args(arm)[0] for arm in arms if get_origin(arm) is tuple]
            inside: list[Place] = [(arm, lambda part: part) for arm in arms if _is(kind, arm)][-1:]
            inside = inside or [(arm, lambda part: (part,)) for arm in items if _is(kind, arm)][:1]
            if not inside and isinstance(value, lmloom.Part):
                inside = _places([value], kind)
            for interface, wrap in inside:
                places.append((interface, functools.partial(_around, host, field.alias, wrap)))
    return places


def _is(kind: str, interface: object) -> bool:
    return getattr(interface, "kind", None) == kind


def _around(host: Any, option: str, wrap: Callable[[Any], Any], part: lmloom.Part) -> Any:
    return attrs.evolve(host, **{option: wrap(part)})


def _refuse_if_misspelt(kind: str, hosts: Hosts) -> None:
    """A kind that no part takes may be a new one, unless it is nearly one that there is."""
    others = {part["kind"] for part in lmloom.list_parts()} - {kind}
    for near in difflib.get_close_matches(kind, others, n=1, cutoff=0.9):
        is_taken = near in BENCHES or _places(hosts(), near)
        require(not is_taken, f'no part takes a "{kind}". Did you mean "{near}"?')
