"""The core's commands, each a thin shell round a public function."""

import itertools
import json
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import typer

import lmloom
from lmloom._cli import inputs
from lmloom._cli.output import refuse_unfinished, write, write_columns, write_figures, write_json
from lmloom._config.layers import parse_overrides
from lmloom._config.serialize import as_toml
from lmloom._errors import Interrupted, LmloomError, counted, inert
from lmloom._interfaces.source import is_run_folder
from lmloom._registry.catalog import DEFAULT
from lmloom._toml import shown

# From a spec


SpecFile = Annotated[Path | None, typer.Argument(help="A TOML file. With --data it is optional.")]
Data = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A file to train on; repeatable.")
]
Preset = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The preset that fills in what the spec leaves out."),
]
Budget = Annotated[
    str | None,
    typer.Option(metavar="AMOUNT", help='Plan the run for "10min", "200M tokens" or "1e15 FLOPs".'),
]


def init(
    spec: Annotated[Path, typer.Argument(help="The file to write.")] = Path("model.toml"),
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="The file to train on.")] = None,
    preset: Annotated[str, typer.Option(metavar="NAME", help="The starting point.")] = DEFAULT,
    overrides: inputs.Overrides = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Write a first spec."""
    path = lmloom.init(spec, data=data, preset=preset, overrides=parse_overrides(overrides or []))
    if as_json:
        write_json({"spec": path})
    else:
        write(f"Wrote {path}. Next: lmloom train {shlex.quote(str(path))} --out runs/first\n")


def check(
    spec: SpecFile = None,
    data: Data = None,
    preset: Preset = None,
    budget: Budget = None,
    overrides: inputs.Overrides = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Check a spec and its data. It is printed with every default, and with its plan."""
    if not (spec or data):
        raise LmloomError("give a spec, or a text file with --data")
    from lmloom._api.building import in_words

    report = lmloom.check(spec or {}, overrides=_changes(data, preset, budget, None, overrides))
    if as_json:
        write_json(report)
    else:
        total, active = report["parameters"], report["active_parameters"]
        sizes = f"{total:,} parameters" + (f" ({active:,} active)" if active < total else "")
        sizes += f", a vocabulary of {report['vocab_size']:,}"
        lines = [*report["notes"]]
        if "plan" in report:
            lines.append(in_words(report["plan"]))
        plan = "".join(f"# {inert(line)}\n" for line in lines)
        write(f"{as_toml(report['spec'])}\n{plan}# No problems found: {sizes}.\n")


def train(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for the run.")],
    spec: SpecFile = None,
    data: Data = None,
    preset: Preset = None,
    budget: Budget = None,
    overrides: inputs.Overrides = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="A torch device, such as cpu or cuda:1.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue RUN, or start it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False,
    branch: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on from this run or checkpoint.")
    ] = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Train a model. Ctrl-C saves it for --resume."""
    if not (spec or data or resume or branch):
        raise LmloomError("give a spec, or a text file with --data")
    from lmloom._runtime.distributed import World

    if not (is_main := World.from_environment().is_main):
        warnings.simplefilter("ignore")  # The main process gives the same.
    changes = _changes(data, preset, budget, device, overrides)
    try:
        model = lmloom.train(
            spec or {}, out, overrides=changes, resume=resume, overwrite=overwrite, branch=branch
        )
    except Interrupted as stop:
        again = [word for word in context.obj if word not in ("--overwrite", "--resume")]
        if is_main:
            typer.echo(f"{stop} To go on:\n  lmloom {shlex.join(again)} --resume", err=True)
        raise typer.Exit(130) from None
    summary = model.summary
    if is_main and as_json:
        write_json(summary | {"seconds": model.history[-1]["seconds"]})
    elif is_main:
        write(f"Saved {out} after {counted(summary['steps'], 'step')}.\n")
        if summary["validation"]:
            write("The best checkpoint on the validation data:\n")
            write_figures(summary["validation"], indent="  ")


def _changes(
    data: list[Path] | None,
    preset: str | None,
    budget: str | None,
    device: str | None,
    overrides: list[str] | None,
) -> dict[str, Any]:
    flags = {"preset": preset, "train.budget": budget, "train.device": device}
    given = {key: value for key, value in flags.items() if value}
    files = {"data.train": [*map(inputs.as_file, data)]} if data else {}
    return _with_settings(given | files, parse_overrides(overrides or []))


def _with_settings(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Join what a command's flags stand for with its `--set`. The two may not disagree."""
    for key, value in flags.items():
        if settings.get(key, value) != value:
            raise LmloomError(
                f"{key} is given by its own flag and by --set. Leave one of them out."
            )
    return {**flags, **settings}


# From a model


_RULE = "-" * 8  # after each of several texts, which may hold line ends
_FIELD = "data.field"
_LINE_ENDS = str.maketrans({"\n": r"\n", "\r": r"\r"})

Bos = Annotated[bool, typer.Option(help="Whether BOS comes first, as in training.")]
SpecialTokens = Annotated[
    bool, typer.Option("--special-tokens", help="Read a special token's name as that token.")
]


def evaluate(
    model: inputs.ModelArgument,
    file: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="The data, by default a split of the run's."),
    ] = None,
    split: Annotated[
        Literal["validation", "test"] | None,
        typer.Option(help="The split of the run's data, by default validation."),
    ] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens from one window to the next.")] = None,
    context: Annotated[int | None, typer.Option(help="Tokens in one window.")] = None,
    pseudo: Annotated[
        bool, typer.Option("--pseudo-perplexity", help="For a masked model; one pass per token.")
    ] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of [data] or [task]."),
    ] = None,
    device: inputs.Device = "auto",
    weights: inputs.Weights = "auto",
    as_json: inputs.AsJson = False,
) -> None:
    """Measure perplexity or a task's metrics on held-out data."""
    if file and split:
        raise LmloomError("give a FILE or --split, not both")
    figures = lmloom.load(model, device=device, weights=weights).evaluate(
        [*map(inputs.as_file, file)] if file else None,
        split=split or "validation",
        stride=stride,
        context=context,
        pseudo_perplexity=pseudo,
        overrides=parse_overrides(settings or []),
        progress=True,
    )
    if "trained_on" in figures and not as_json:
        share = figures.pop("trained_on")
        amount = f"{share:.0%}" if share >= 0.01 else "less than 1%"
        write(f"Not held out: the model was trained on {amount} of this data.\n")
    (write_json if as_json else write_figures)(figures)


def score(
    model: inputs.ModelArgument,
    texts: inputs.Texts = None,
    input_file: inputs.InputFile = None,
    given: Annotated[str, typer.Option(metavar="CONTEXT", help="Condition on this text.")] = "",
    bos: Bos = True,
    special_tokens: SpecialTokens = False,
    eos: Annotated[bool, typer.Option(help="Without EOS, each text is a prefix.")] = True,
    per_token: Annotated[bool, typer.Option("--per-token", help="Score each token.")] = False,
    settings: inputs.InputSettings = None,
    device: inputs.Device = "auto",
    weights: inputs.Weights = "auto",
    as_json: inputs.AsJson = False,
) -> None:
    """Print each text's log-probability and number of tokens, and how many are unknown if any."""
    lines = _texts(model, texts or [], input_file, parse_overrides(settings or []))
    loaded = lmloom.load(model, device=device, weights=weights)
    if loaded.spec.objective.masked:
        typer.echo("This is a masked model: each score is a pseudo-log-likelihood.", err=True)
    for group in inputs.in_groups(lines):
        for result in loaded.score(
            group, given=given, bos=bos, eos=eos, special_tokens=special_tokens
        ):
            row = attrs.asdict(result, filter=lambda field, _: field.repr is True)
            if per_token:
                row["per_token"] = [
                    {"id": i, "text": loaded.tokenizer.spelling(i), "log_prob": log_prob}
                    for i, log_prob in zip(result.ids, result.log_probs, strict=True)
                ]
            if as_json:
                write_json(row)
                continue
            text = result.text.translate(_LINE_ENDS) if input_file else result.text
            unknown = f"\t{result.unknown_tokens} unknown" if result.unknown_tokens else ""
            write(f"{result.log_prob:.4f}\t{result.tokens}\t{text}{unknown}\n")
            for token in row.get("per_token", ()):
                write(f"  {token['log_prob']:8.4f}\t{token['text']!r}\n")


def generate(
    model: inputs.ModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    input_file: inputs.InputFile = None,
    bos: Bos = True,
    special_tokens: SpecialTokens = False,
    samples: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="Samples for each prompt.")
    ] = None,
    max_tokens: inputs.MaxTokens = 200,
    stop: inputs.Stop = None,
    temperature: inputs.Temperature = None,
    top_k: inputs.TopK = None,
    top_p: inputs.TopP = None,
    min_p: inputs.MinP = None,
    repetition_penalty: inputs.RepetitionPenalty = None,
    json_schema: inputs.JsonSchema = None,
    regex: inputs.Regex = None,
    seed: inputs.Seed = None,
    decoder: inputs.Decoder = DEFAULT,
    draft: inputs.Draft = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A decoder's option, a processor, or data.field."
        ),
    ] = None,
    device: inputs.Device = "auto",
    weights: inputs.Weights = "auto",
    as_json: inputs.AsJson = False,
) -> None:
    """Continue a prompt, or each line or record of a file."""
    from lmloom._inference.options import decoder_for, make_decoder, make_drafter

    if prompt and input_file:
        raise LmloomError("give either --prompt or --input FILE")
    flags = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    flags["repetition_penalty"] = repetition_penalty
    chosen: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    chosen |= inputs.constraint(json_schema, regex)
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "seed": seed,
        "stop": stop or (),
        "bos": bos,
        "special_tokens": special_tokens,
    }
    changes = parse_overrides(settings or [])
    reading = {k: changes.pop(k) for k in [*changes] if input_file and k.startswith("data.")}
    options["model_defaults"] = changes.pop("model_defaults", True)
    chosen = _with_settings(chosen, changes)
    if decoder != DEFAULT:  # A wrong option is refused before the model is loaded.
        make_decoder(decoder, chosen)
    count = samples or 1
    prompts = iter([prompt]) if input_file is None else _texts(model, [], input_file, reading)
    loaded = lmloom.load(model, device=device, weights=weights)
    options["decoder"], options["processors"] = make_decoder(decoder_for(loaded, decoder), chosen)
    options["draft"] = make_drafter(draft)
    if not (as_json or input_file or count > 1):
        stream = loaded.stream(prompt, **options)
        if sys.stdout.isatty():
            write(prompt)
        try:
            for piece in stream:
                write(piece)
        finally:
            write("\n")
        return
    unfinished = 0
    for number, group in enumerate(inputs.in_groups(prompts)):
        if seed is not None:  # Otherwise a prompt that recurs in a later group would repeat itself.
            options["seed"] = seed + number
        generations = loaded.generate([p for p in group for _ in range(count)], **options)
        unfinished += sum(generation.unfinished for generation in generations)
        results = iter(generations)
        for text in group:
            rows = [{"text": r.text, "finish": r.finish} for r in itertools.islice(results, count)]
            if as_json:
                asked = {"prompt": text} if input_file else {}
                write_json(asked | rows[0] | ({"samples": rows} if samples else {}))
            else:
                write("".join(f"{text}{row['text']}\n{_RULE}\n" for row in rows))
    if not as_json:
        refuse_unfinished(unfinished)


def tokenize(
    model: inputs.ModelArgument,
    texts: inputs.Texts = None,
    input_file: inputs.InputFile = None,
    settings: inputs.InputSettings = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Print the tokens of a text, with their ids."""
    lines = _texts(model, texts or [], input_file, parse_overrides(settings or []))
    tokenizer = lmloom.load_tokenizer(model)
    for ids in map(tokenizer.encode, lines):
        if as_json:
            write_json({"ids": ids})
        else:
            symbols = "|".join(map(tokenizer.spelling, ids))
            symbols = symbols.translate(_LINE_ENDS) if input_file else symbols
            write(f"{' '.join(map(str, ids))}\t{symbols}\n")


def _texts(
    model: str, texts: list[str], file: str | None, settings: Mapping[str, Any]
) -> Iterator[str]:
    """Read a command's texts. Records are read by the field that is set, or else by the run's."""
    for key in settings:
        if key != _FIELD or file is None:
            raise LmloomError(f"cannot set {key}: only {_FIELD} can be set, for --input FILE")
    if settings:
        return inputs.read_texts(texts, file, str(settings[_FIELD]))
    if file and not texts and is_run_folder(Path(model)):
        from lmloom._api.stored_run import StoredRun

        field = StoredRun.open(model).table.get("data", {}).get("field")
        if field and isinstance(field, str):
            file = str(inputs.as_file(Path(file)))
            return inputs.read_texts(texts, file, field if inputs.has_field(file, field) else None)
    return inputs.read_texts(texts, file)


# About the installed parts


def list_parts(
    kind: Annotated[str | None, typer.Argument(help="Such as encoder or optimizer.")] = None,
    as_json: inputs.AsJson = False,
) -> None:
    """List the installed parts."""
    parts = lmloom.list_parts(kind)
    if as_json:
        write_json({"parts": parts})
    else:
        columns = ["kind", "name", "plugin", "summary"]
        rows = [[part[column] for column in columns] for part in parts]
        write_columns([[*map(str.upper, columns)], *rows])


def describe(
    kind: Annotated[str, typer.Argument(help="Such as encoder.")],
    name: Annotated[str, typer.Argument(help="Such as lstm.")],
    as_json: inputs.AsJson = False,
) -> None:
    """Explain a part and its options."""
    part = lmloom.describe(kind, name)
    if as_json:
        write_json(part)
        return
    write(f'{kind} "{part["name"]}", from the plugin {part["plugin"]}\n\n{part["description"]}\n')
    for option in part["options"]:
        default = "" if option["default"] is None else f" = {shown(option['default'])}"
        note = ", required" if option["required"] else ""
        write(f"\n{option['name']}{default}  ({option['expects']}{note})\n")
        write(f"    {option['help']}\n" if option["help"] else "")


def schema(as_json: Annotated[bool, typer.Option("--json", help="On one line.")] = False) -> None:
    """Print a JSON Schema of specs, for editors."""
    write(json.dumps(lmloom.schema(), indent=None if as_json else 2) + "\n")
