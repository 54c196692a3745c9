"""For plugins' commands: the arguments and the output of lmloom's own, so that all agree."""

from lmloom._cli.inputs import as_file, in_groups, read_texts
from lmloom._cli.options import (
    AsJson,
    Decoder,
    Device,
    InputFile,
    MaxTokens,
    MinP,
    ModelArgument,
    Overrides,
    RepetitionPenalty,
    Seed,
    Stop,
    Temperature,
    Texts,
    TopK,
    TopP,
    Weights,
)
from lmloom._cli.output import align_columns, write, write_columns, write_figures, write_json
from lmloom._config.layers import parse_overrides

__all__ = [
    "AsJson",
    "Decoder",
    "Device",
    "InputFile",
    "MaxTokens",
    "MinP",
    "ModelArgument",
    "Overrides",
    "RepetitionPenalty",
    "Seed",
    "Stop",
    "Temperature",
    "Texts",
    "TopK",
    "TopP",
    "Weights",
    "align_columns",
    "as_file",
    "in_groups",
    "parse_overrides",
    "read_texts",
    "write",
    "write_columns",
    "write_figures",
    "write_json",
]
