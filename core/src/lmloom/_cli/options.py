"""The arguments that several commands share."""

from typing import Annotated, Literal

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help='A run folder, or a source such as "hf:NAME".')
]
Device = Annotated[
    str, typer.Option(metavar="NAME", help='A torch device; "auto" takes CUDA, MPS, then the CPU.')
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one value of the spec; repeatable."),
]
Texts = Annotated[
    list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts, if there is no --input.")
]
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

MaxTokens = Annotated[int, typer.Option(help="The most tokens to generate.")]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="Stop at this text; repeatable.")
]
Temperature = Annotated[
    float | None, typer.Option(help="Divides the logits: 1 by default, 0 is greedy.")
]
TopK = Annotated[int | None, typer.Option(help="Sample from the k likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that sum to p.")]
MinP = Annotated[
    float | None, typer.Option(help="Drop tokens below this share of the top probability.")
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, makes the tokens so far less likely.")
]
Seed = Annotated[int | None, typer.Option(help="Makes the sample repeatable.")]
Decoder = Annotated[str, typer.Option(metavar="NAME", help="The decoding method, such as beam.")]
