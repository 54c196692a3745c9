"""The arguments that several commands share."""

from typing import Annotated, Literal

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help='A run folder, or "source:name".')
]
Device = Annotated[str, typer.Option(help='A torch device; "auto" takes CUDA, MPS, then the CPU.')]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one value of the spec; repeatable."),
]
Texts = Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...")]
InputFile = Annotated[
    str | None,
    typer.Option(
        "--input", metavar="FILE", help='UTF-8, a text per line or record; "-" is standard input.'
    ),
]
InputSettings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="data.field=KEY", help="Where FILE's records have the text."),
]
Weights = Annotated[
    Literal["auto", "float32", "bfloat16", "int8"],
    typer.Option(help='How matrices are held. "auto" takes 16 bits only where no value changes.'),
]

MaxTokens = Annotated[int, typer.Option(help="Stop here unless EOS comes first.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Or here; repeatable.")]
Temperature = Annotated[float | None, typer.Option(help="1 unless given; 0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Keep so many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Keep the fewest that sum to this.")]
MinP = Annotated[
    float | None, typer.Option(help="Keep those with this share of the top probability.")
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, makes the tokens so far less likely.")
]
Seed = Annotated[int | None, typer.Option(help="Makes the sample repeatable.")]
Decoder = Annotated[str, typer.Option(metavar="NAME", help="See: list decoder.")]
