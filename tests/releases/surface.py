"""The public surface, a promise on each line. Run this file to add new lines to surface.txt."""

import contextlib
import functools
import inspect
import io
import json
import os
import shlex
import tempfile
from pathlib import Path

import attrs
import typer

import lmloom
import lmloom_analysis
import lmloom_harness
import lmloom_huggingface
import lmloom_scoring
import lmloom_transformer
from lmloom._cli.app import _application, run
from lmloom._config.spec import ModelOptions, TrainOptions
from lmloom._interfaces.part import options_of

PROMISED = Path(__file__).with_name("surface.txt")
# A trial takes too long for COMMANDS, so the test that runs one checks these.
PROMISED_OF_TRIALS = PROMISED.with_name("trial.txt")
MODULES = (
    lmloom,
    lmloom.cli,
    lmloom.testing,
    lmloom_analysis,
    lmloom_harness,
    lmloom_huggingface,
    lmloom_scoring,
    lmloom_transformer,
)

FILES = {
    "input.txt": "the loom hums\nthe weaver sings\n" * 20,
    "table.csv": "text,label\n" + "fine,a\npoor,b\n" * 10,
    "tags.conll": "Ada B-PER\nwove O\n\n" * 20,
    "pairs.tsv": "source\ttarget\n" + "eins\tone\n" * 20,
    "liked.jsonl": '{"prompt": "a", "chosen": "b", "rejected": "c"}\n' * 20,
    "nbest.jsonl": '{"ref": "a", "hyps": [{"text": "a", "score": 0}]}\n',
    "chats.jsonl": '{"prompt": "a", "completion": "b"}\n' * 20,
    "minimal.jsonl": '{"sentence_good": "a", "sentence_bad": "b"}\n',
    "other.jsonl": '{"sentence_good": "b", "sentence_bad": "a"}\n',
    "llama.toml": 'preset = "llama"\ntokenizer = "word"\ntrain.steps = 1\ndata.train = "input.txt"',
    "tiny.toml": 'tokenizer = "byte"\nencoder.width = 8\ntrain.steps = 1\n'
    'data = {train = "input.txt", test = 0.1}',
}
COMMANDS = """
init new.toml --data input.txt
check tiny.toml
train tiny.toml --out run
train tiny.toml --out sparse --set projection=sparsemax
train tiny.toml --out masked --set objective=mlm
train tiny.toml --out labels --set data.type=table --set data.train=table.csv
train tiny.toml --out tags --set data.type=conll --set data.train=tags.conll \
--set train.steps=30
train tiny.toml --out answers --set data.type=pairs --set data.train=pairs.tsv
train tiny.toml --out reward --set data.type=preferences --set data.train=liked.jsonl \
--set objective=reward
train llama.toml --out llama
train llama.toml --out bytes --set tokenizer=byte
export llama --to exported
export bytes --to exported.gguf
check tiny.toml --set data.type=chat --set data.train=chats.jsonl
chat run a --max-tokens 1
eval run
eval run minimal.jsonl
eval masked --pseudo-perplexity
eval answers
eval labels
eval tags
eval run minimal.jsonl other.jsonl
score run a --per-token
generate run --input minimal.jsonl --samples 2 --max-tokens 1 --set data.field=sentence_good
fill masked [MASK]
rescore run nbest.jsonl
rescore run nbest.jsonl --summary
predict labels fine
predict tags 'Ada wove'
predict answers eins
predict reward 'a\tb'
tokenize run a
list
describe encoder lstm
plugin list
plugin check decoding
plugin new mine --kind projection --name mine
inspect tightness run --samples 1 --max-tokens 1
inspect gradients run
inspect exposure run
inspect neighbors run
sweep tiny.toml --out grid
compare grid mine --test
runs grid
cache
check --data input.txt --budget '20k tokens'
report grid --out page.html --details 0
"""
# What is under these keys is named by the user, or is a spec.
OPEN = {
    "spec",
    "settings",
    "probabilities",
    "confusion",
    "labels",
    "by_label",
    "by_file",
    "default",
    "models",
    "benchmarks",
}
# Programs get these from lmloom, and do not make them.
HANDED_OUT = {
    "Candidate", "Generation", "Hypothesis", "Outcome", "Progress", "Registry", "Rescoring",
    "Score", "Spec",
}  # fmt: skip


def signature(name, function):
    """An argument's place counts only if it can be given by place."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name.startswith("_"):
            continue
        position = f" at {place}" * (each.kind <= each.POSITIONAL_OR_KEYWORD)
        plain = isinstance(each.default, str | int | float | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
        bare = each.replace(annotation=each.empty, default=each.empty)
        yield f"{name}({bare}{default}{position})"


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("lmloom")]
    keys = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    for key in sorted(key for key in keys if not key.startswith("_")):
        if inspect.isfunction(value := getattr(cls, key, None)):
            required = " abstract" * (key in getattr(cls, "__abstractmethods__", ()))
            yield from signature(f"{name}.{key}{required}", value)
        else:
            yield f"{name}.{key}"
    if (
        attrs.has(cls) or cls in (lmloom.Frontier, lmloom.Engine)
    ) and cls.__name__ not in HANDED_OUT:
        yield from signature(name, cls)


def python():
    for module in MODULES:
        for key in module.__all__:
            yield (name := f"{module.__name__}.{key}")
            if inspect.isclass(value := getattr(module, key)):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from signature(name, value)


def spec_keys():
    tables = {"": lmloom.Spec, "model": ModelOptions, "head": lmloom.Head, "train": TrainOptions}
    for part in lmloom.list_parts():
        tables[f"{part['kind']} {part['name']}"] = lmloom.get(part["kind"], part["name"])
    yield from ("spec preset", "spec extends", "spec tokenizer from", "spec head outputs")
    for name, cls in tables.items():
        yield from (
            f"spec {name} {key}".replace("  ", " ").strip() for key in ("", *options_of(cls))
        )


def flags(command, name):
    for parameter in command.params:
        options = [option for option in parameter.opts if option.startswith("-")]
        yield from (f"{name} {option}" for option in options or [f"{parameter.name.upper()}"])
    for key, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{name} {key}")


def fields(value, name):
    if isinstance(value, list):
        yield from (line for item in value for line in fields(item, name))
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield f"{name}.{key}"
        yield from () if key in OPEN else fields(inner, f"{name}.{key}")


def json_fields():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, text in FILES.items():
            Path(name).write_text(text)
        for words in map(shlex.split, COMMANDS.strip().splitlines()):
            with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
                run([*words, "--json"])
            name = " ".join(words[: 1 + (words[0] in ("plugin", "inspect"))])
            yield from fields(json.loads(out.getvalue()), f"json {name}")
        yield from fields(lmloom.read_run("run"), "read_run")


@functools.cache
def surface():
    commands = ["", *(part["name"] for part in lmloom.list_parts("command"))]
    applications = (typer.main.get_command(_application(each)) for each in commands)
    command_line = (line for each in applications for line in flags(each, "command"))
    return {*python(), *spec_keys(), *command_line, *json_fields()}


if __name__ == "__main__":
    os.environ["LMLOOM_REGISTRY"] = ""
    old = PROMISED.read_text().splitlines() if PROMISED.exists() else []
    PROMISED.write_text("".join(f"{line}\n" for line in sorted({*old, *surface()})))
