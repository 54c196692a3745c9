"""The commands that start from a model."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import typer

import lmloom
from lmloom._cli.inputs import as_file, has_field, in_groups, read_texts
from lmloom._cli.options import (
    AsJson,
    Decoder,
    Device,
    InputFile,
    InputSettings,
    MaxTokens,
    MinP,
    ModelArgument,
    RepetitionPenalty,
    Seed,
    Stop,
    Temperature,
    Texts,
    TopK,
    TopP,
    Weights,
)
from lmloom._cli.output import write, write_figures, write_json
from lmloom._config.layers import parse_overrides, with_settings
from lmloom._errors import LmloomError
from lmloom._interfaces.source import is_run_folder
from lmloom._registry.catalog import DEFAULT

_RULE = "-" * 8  # after each of several texts, which may hold line ends
_FIELD = "data.field"
_LINE_ENDS = str.maketrans({"\n": r"\n", "\r": r"\r"})

Bos = Annotated[bool, typer.Option(help="Whether BOS comes first, as in training.")]
SpecialTokens = Annotated[
    bool, typer.Option("--special-tokens", help="Read a special token's name as that token.")
]


def evaluate(
    model: ModelArgument,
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
    device: Device = "auto",
    weights: Weights = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure perplexity or a task's metrics on held-out data."""
    if file and split:
        raise LmloomError("give a FILE or --split, not both")
    figures = lmloom.load(model, device=device, weights=weights).evaluate(
        [*map(as_file, file)] if file else None,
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
    model: ModelArgument,
    texts: Texts = None,
    input_file: InputFile = None,
    given: Annotated[str, typer.Option(metavar="CONTEXT", help="Condition on this text.")] = "",
    bos: Bos = True,
    special_tokens: SpecialTokens = False,
    eos: Annotated[bool, typer.Option(help="Without EOS, each text is a prefix.")] = True,
    per_token: Annotated[bool, typer.Option("--per-token", help="Score each token.")] = False,
    settings: InputSettings = None,
    device: Device = "auto",
    weights: Weights = "auto",
    as_json: AsJson = False,
) -> None:
    """Print each text's log-probability and number of tokens, and how many are unknown if any."""
    lines = _texts(model, texts or [], input_file, parse_overrides(settings or []))
    loaded = lmloom.load(model, device=device, weights=weights)
    if loaded.spec.objective.masked:
        typer.echo("This is a masked model: each score is a pseudo-log-likelihood.", err=True)
    for group in in_groups(lines):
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
    model: ModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    input_file: InputFile = None,
    bos: Bos = True,
    special_tokens: SpecialTokens = False,
    samples: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="Samples for each prompt.")
    ] = None,
    max_tokens: MaxTokens = 200,
    stop: Stop = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    decoder: Decoder = DEFAULT,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A decoder's option, a processor, or data.field."
        ),
    ] = None,
    device: Device = "auto",
    weights: Weights = "auto",
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, or each line or record of a file."""
    from lmloom._inference.engine import make_decoder

    if prompt and input_file:
        raise LmloomError("give either --prompt or --input FILE")
    flags = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    flags["repetition_penalty"] = repetition_penalty
    chosen = {name: value for name, value in flags.items() if value is not None}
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
    options["decoder"], processors = make_decoder(decoder, with_settings(chosen, changes))
    if processors:
        options["processors"] = processors
    count = samples or 1
    prompts = iter([prompt]) if input_file is None else _texts(model, [], input_file, reading)
    loaded = lmloom.load(model, device=device, weights=weights)
    if not (as_json or input_file or count > 1):
        stream = loaded.stream(prompt, **options)
        if sys.stdout.isatty():
            write(prompt)
        for piece in stream:
            write(piece)
        write("\n")
        return
    for number, group in enumerate(in_groups(prompts)):
        if seed is not None:  # Otherwise a prompt that recurs in a later group would repeat itself.
            options["seed"] = seed + number
        results = iter(loaded.generate([p for p in group for _ in range(count)], **options))
        for text in group:
            rows = [{"text": r.text, "finish": r.finish} for r in itertools.islice(results, count)]
            if as_json:
                asked = {"prompt": text} if input_file else {}
                write_json(asked | rows[0] | ({"samples": rows} if samples else {}))
            else:
                write("".join(f"{text}{row['text']}\n{_RULE}\n" for row in rows))


def tokenize(
    model: ModelArgument,
    texts: Texts = None,
    input_file: InputFile = None,
    settings: InputSettings = None,
    as_json: AsJson = False,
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
    """Unless a field is set, records are read by the one that the run was trained on."""
    for key in settings:
        if key != _FIELD or file is None:
            raise LmloomError(f"cannot set {key}: only {_FIELD} can be set, for --input FILE")
    if settings:
        return read_texts(texts, file, str(settings[_FIELD]))
    if file and not texts and (own := _trained_field(model)):
        file = str(as_file(Path(file)))
        return read_texts(texts, file, own if has_field(file, own) else None)
    return read_texts(texts, file)


def _trained_field(model: str) -> str | None:
    from lmloom._api.run_folder import RunFolder

    if not is_run_folder(Path(model)):
        return None
    field = RunFolder(model).spec().table.get("data", {}).get("field")
    return field if isinstance(field, str) else None
