"""`lmloom inspect`. It imports no torch until a diagnostic runs."""

import collections
import inspect
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import lmloom
import lmloom_analysis
from lmloom import cli
from lmloom_analysis.diagnostics.wording import METHODS, standing

app = typer.Typer(help="Look into one model.", no_args_is_help=True)

Data = Mapping[str, Any]
Files = Annotated[
    list[Path] | None, typer.Argument(metavar="[FILE]...", help="Or the run's validation split.")
]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it: .png, .svg or .pdf.")]
Samples = Annotated[int, typer.Option(help="How many texts to average over.")]
Length = Annotated[int, typer.Option(help="Tokens in each, if the context has room.")]
Seed = Annotated[int, typer.Option(help="Of the samples.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option of the decoder.")
]

_COST_HEADINGS = {
    "parameters": "parameters",
    "active_parameters": "active",
    "training_parameters": "for training",
    "flops_per_token": "FLOPs a token",
}


class Inspect(lmloom.Command):
    """`lmloom inspect DIAGNOSTIC MODEL` looks into one model."""

    run = app


def _inspect(
    name: str,
    show: Callable[[Data], None],
    model: str,
    device: str,
    weights: cli.Weights,
    plot: Path | None,
    as_json: bool,
    settings: list[str] | None = None,
    **options: Any,
) -> None:
    """Every diagnostic takes the options that were given, and has the same three outputs."""
    from lmloom_analysis import plots

    if plot:
        plots.refuse_if_unknown_format(plot)
    given = {key: value for key, value in options.items() if value is not None}
    if given.get("files"):
        given["files"] = [*map(cli.as_file, given["files"])]
    for key, value in cli.parse_overrides(settings or []).items():
        known = lmloom.describe("decoder", given["decoder"])["options"]
        if key not in (option["name"] for option in known):
            raise lmloom.LmloomError(f'--set: the decoder has no option "{key}"')
        given[key] = value
    diagnostic = getattr(lmloom_analysis, name)
    data = diagnostic(lmloom.load(model, device=device, weights=weights), **given)
    (cli.write_json if as_json else show)(data)
    if plot:
        plots.save(getattr(inspect.getmodule(diagnostic), f"plot_{name}")(data), plot)


def _spread(count: int) -> list[int]:
    """1, 2, 4 and so on, and the last."""
    return sorted({2**power for power in range(count.bit_length())} | {count} - {0})


@app.command()
def tightness(
    model: cli.ModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What the samples continue.")] = "",
    samples: Samples = 64,
    max_tokens: Annotated[int, typer.Option(help="How long to wait for EOS.")] = 128,
    temperature: cli.Temperature = None,
    top_k: cli.TopK = None,
    top_p: cli.TopP = None,
    decoder: cli.Decoder = "default",
    settings: Settings = None,
    seed: Seed = 0,
    plot: Plot = None,
    device: cli.Device = "auto",
    weights: cli.Weights = "auto",
    as_json: cli.AsJson = False,
) -> None:
    """Does probability leak to endless strings?"""
    _inspect("tightness", _show_tightness, **locals())


def _show_tightness(data: Data) -> None:
    cli.write(f"{data['verdict']}: {data['reason']}.\n\n")
    bound, ended = data["log_eos_lower_bound"], data["ended"]
    cli.write_columns(
        [
            ["the farthest embedding from that of EOS", f"{data['distance_from_eos']:.4g}"],
            ["the encoder's bound", f"{data['encoder_bound']:.4g}"],
            ["the least p(EOS)", f"exp({bound:.4g})" if data["verdict"] == "tight" else "0"],
        ]
    )
    cli.write("\n")
    rows = [[f"{n:,}", f"{ended[n - 1]:.1%}"] for n in _spread(len(ended))]
    cli.write_columns([["length", f"ended, of {data['samples']:,} samples"], *rows])


@app.command()
def gradients(
    model: cli.ModelArgument,
    files: Files = None,
    length: Length = 64,
    samples: Samples = 32,
    plot: Plot = None,
    device: cli.Device = "auto",
    weights: cli.Weights = "auto",
    as_json: cli.AsJson = False,
) -> None:
    """The norm of the gradient against distance back in time."""
    _inspect("gradients", _show_gradients, **locals())


def _show_gradients(data: Data) -> None:
    norms = data["norms"]
    rows = [[f"{d:,}", f"{norms[d]:.3g}"] for d in (0, *_spread(len(norms) - 1))]
    cli.write_columns([["steps back", "norm of the gradient"], *rows])
    if data["rate"]:
        cli.write(f"\nEach step back multiplies it by about {data['rate']:.3f}.\n")
    if data["source"] == "samples":
        cli.write("The text is the model's own, for want of a FILE or validation data.\n")


@app.command()
def exposure(
    model: cli.ModelArgument,
    files: Files = None,
    length: Length = 48,
    samples: Samples = 64,
    temperature: cli.Temperature = None,
    top_k: cli.TopK = None,
    top_p: cli.TopP = None,
    decoder: cli.Decoder = "default",
    settings: Settings = None,
    seed: Seed = 0,
    plot: Plot = None,
    device: cli.Device = "auto",
    weights: cli.Weights = "auto",
    as_json: cli.AsJson = False,
) -> None:
    """The cost of teacher forcing: behaviour after true text, and after the model's own."""
    _inspect("exposure", _show_exposure, **locals())


def _show_exposure(data: Data) -> None:
    def mean(side: Mapping[str, Sequence[float]], measure: str, span: slice) -> str:
        values = side[measure][span]
        return f"{statistics.fmean(values, side['counts'][span]):.3f}" if values else "-"

    columns = [(m, side) for m in ("entropy", "surprisal", "repetition") for side in data]
    rows = [
        ["", *(m if side == "true" else "" for m, side in columns)],
        ["positions", *(s for _, s in columns)],
    ]
    ends = _spread(max(len(side["counts"]) for side in data.values()))
    for start, stop in zip([0, *ends], ends, strict=False):
        means = (mean(data[side], measure, slice(start, stop)) for measure, side in columns)
        rows.append([f"{start + 1}-{stop}" if stop > start + 1 else str(stop), *means])
    cli.write_columns(rows)


@app.command()
def neighbors(
    model: cli.ModelArgument,
    symbol: Annotated[str | None, typer.Argument(help="One symbol; or use --given.")] = None,
    given: Annotated[str | None, typer.Option(metavar="CONTEXT", help="Use its vector.")] = None,
    top: Annotated[int, typer.Option(help="How many to show.")] = 10,
    space: Annotated[
        Literal["input", "output"] | None, typer.Option(help="Which embedding; output by default.")
    ] = None,
    plot: Plot = None,
    device: cli.Device = "auto",
    weights: cli.Weights = "auto",
    as_json: cli.AsJson = False,
) -> None:
    """The symbols nearest to a symbol or to a context, by cosine similarity."""
    _inspect("neighbors", _show_neighbors, **locals())


def _show_neighbors(data: Data) -> None:
    rows = [[f"{near['similarity']:.3f}", repr(near["text"])] for near in data["neighbors"]]
    cli.write_columns([["cosine", f"nearest to {data['query']!r}"], *rows])


@app.command()
def attention(
    model: cli.ModelArgument,
    text: Annotated[str, typer.Argument(help="A short text for the model to read.")],
    layers: Annotated[
        list[int] | None,
        typer.Option("--layer", metavar="N", help="Only this layer, from 0. Repeatable."),
    ] = None,
    heads: Annotated[
        list[int] | None,
        typer.Option("--head", metavar="N", help="Only this head, from 0. Repeatable."),
    ] = None,
    plot: Plot = None,
    device: cli.Device = "auto",
    weights: cli.Weights = "auto",
    as_json: cli.AsJson = False,
) -> None:
    """Where each head of each layer looks."""
    _inspect("attention", _show_attention, **locals())


def _show_attention(data: Data) -> None:
    from lmloom_analysis.diagnostics.attention import layer_name

    tokens = data["tokens"]
    rows = [["layer", "head", "itself", "previous", "BOS", f"{tokens[-1]!r} looks most at"]]
    for each in data["maps"]:
        weights, last = [*enumerate(each["weights"])], each["weights"][-1]
        shares = [(row[n], row[n - 1], row[0]) for n, row in weights[2:] or weights[-1:]]
        most = sorted(range(len(last)), key=lambda key: -last[key])[:3]
        rows.append(
            [
                layer_name(each),
                str(each["head"]),
                *(f"{statistics.fmean(column):.0%}" for column in zip(*shares, strict=True)),
                ", ".join(f"{tokens[key]!r} {last[key]:.0%}" for key in most),
            ]
        )
    cli.write_columns(rows)
    cli.write("\nThe shares are a token's mean weights on itself, on the one before and on BOS.\n")


@app.command()
def baselines(
    model: cli.ModelArgument,
    sample_bytes: Annotated[
        int, typer.Option(metavar="N", help="The most training text for them to learn from.")
    ] = 16_000_000,
    device: cli.Device = "auto",
    weights: cli.Weights = "auto",
    as_json: cli.AsJson = False,
) -> None:
    """Bits per byte beside those of counting n-grams, and of xz."""
    from lmloom_analysis.diagnostics.baselines import baselines

    opened = lmloom.load(model, device=device, weights=weights)
    data = baselines(opened, sample_bytes=sample_bytes, progress=not as_json)
    (cli.write_json if as_json else _show_baselines)(data)


def _show_baselines(data: Data) -> None:
    rows = [["", "bits per byte", "method", "learned from"]]
    for name, row in data.items():
        share = row.get("training_share", 1)
        read = f"{row['training_bytes']:,} bytes" if "training_bytes" in row else ""
        extent = f"a sample of {_percent(share)}" if share < 1 else "all of the training text"
        figure = f"{row['bits_per_byte']:.3f}"
        rows.append([name, figure, METHODS[name], read and f"{read}, {extent}"])
    cli.write_columns(rows)
    model, counting = data["model"], data["kneser-ney"]
    cli.write(
        f"\nLower is better. All are measured on {model['bytes']:,} bytes of validation text.\n"
    )
    cli.write(f"{standing(model['bits_per_byte'], counting['bits_per_byte'])}\n")
    if counting["training_share"] < 1:
        cli.write("The counts are of a sample, and may do better with a larger --sample-bytes.\n")
    if seen := model.get("trained_on"):
        cli.write(f"The model was trained on {_percent(seen)} of the validation text too.\n")


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


@app.command()
def cost(
    model: Annotated[str, typer.Argument(help="A run folder, hf:NAME or a spec.")],
    context: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in a row; by default as in training.")
    ] = None,
    as_json: cli.AsJson = False,
) -> None:
    """The parameters and the FLOPs of each module, and the size of the cache."""
    (cli.write_json if as_json else _show_cost)(lmloom.cost(model, context=context))


def _show_cost(data: Data) -> None:
    """Modules that differ only in a layer's or expert's number share a row, as do the least."""
    keys = [key for key in _COST_HEADINGS if data[key]]
    if data["active_parameters"] == data["parameters"]:
        keys = [key for key in keys if key != "active_parameters"]
    groups: dict[str, list[Data]] = collections.defaultdict(list)
    for module in data["modules"]:
        groups[re.sub(r"(layers|experts)\.\d+", r"\1.*", module["name"])].append(module)
    for name, modules in [*groups.items()]:
        if all(sum(module[key] for module in modules) < data[key] / 2000 for key in keys):
            groups["others"] = groups.pop("others", []) + groups.pop(name)
    groups = {name: groups[name] for name in sorted(groups, key="others".__eq__)}
    rows = [["", *(_COST_HEADINGS[key] for key in keys), "share"]]
    for name, modules in (*groups.items(), ("total", [data])):
        sums = [sum(module[key] for module in modules) for key in keys]
        figures = (f"{each:,.0f}" if each else "-" for each in sums)
        rows.append([name, *figures, f"{sums[-1] / data['flops_per_token']:.1%}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cli.write_columns([[row[0], *map(str.rjust, row[1:], widths[1:])] for row in rows])
    cli.write(f"\nThe FLOPs are those of training, at a context of {data['context']:,}.\n")
    if declared := data["declared_flops_per_token"]:
        cli.write(f"The parts have declared {declared:,.0f} of them.\n")
    if (size := data["cache_bytes"]) is not None:
        cli.write(f"After that many tokens of generation, a row holds {size:,} bytes.\n")
