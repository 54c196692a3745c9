from . import cli, testing
from ._api.atomic import atomic_file, locked_folder
from ._api.building import build
from ._api.dry_runs import check, cost, init
from ._api.loading import ModelSource, load, load_tokenizer, read_run
from ._api.model import Evaluator, Model
from ._api.parts import describe, get, list_parts, list_plugins, schema
from ._api.training import train
from ._config.serialize import as_table, fingerprint
from ._data.default_parts import column_names, records
from ._devkit import new_plugin
from ._errors import Diverged, Interrupted, LmloomError, SpecError
from ._inference.decoding import Decoder, Frontier, Hypothesis, Processor
from ._inference.engine import Engine, Generation, Request
from ._inference.scoring import Score
from ._interfaces.batch import Batch, Carry, Layout, Loss, State
from ._interfaces.callback import Callback, FlopMeter, Progress, declared_flops
from ._interfaces.conversation import Conversation
from ._interfaces.corpus import Corpus, Dataset, Loader, Split, Tokenised, TrainingSet
from ._interfaces.data import Data, Document, Example, ExampleData, Record
from ._interfaces.encoder import Blueprint, Embedding, Encoder
from ._interfaces.head import Framing, Head, Row, Task
from ._interfaces.network import Adapter, Network
from ._interfaces.objective import Objective
from ._interfaces.optimizer import Optimizer, Schedule, Weight
from ._interfaces.parallel import Launch, Parallel, Replica
from ._interfaces.part import Command, Part, inline, learned, option
from ._interfaces.preset import Budget, Preset, Statistics
from ._interfaces.projection import Projection
from ._interfaces.regularizer import Regularizer, report
from ._interfaces.source import Files, ModelName, Source
from ._interfaces.spec import Spec
from ._interfaces.tokenizer import Tokenizer
from ._model.kernels import Kernels
from ._model.network import inference
from ._registry.catalog import Registry
from ._registry.discovery import hookimpl
from ._runtime.console import Console
from ._runtime.devices import cache_folder
from ._runtime.distributed import World

__all__ = [
    "Adapter",
    "Batch",
    "Blueprint",
    "Budget",
    "Callback",
    "Carry",
    "Command",
    "Console",
    "Conversation",
    "Corpus",
    "Data",
    "Dataset",
    "Decoder",
    "Diverged",
    "Document",
    "Embedding",
    "Encoder",
    "Engine",
    "Evaluator",
    "Example",
    "ExampleData",
    "Files",
    "FlopMeter",
    "Framing",
    "Frontier",
    "Generation",
    "Head",
    "Hypothesis",
    "Interrupted",
    "Kernels",
    "Launch",
    "Layout",
    "LmloomError",
    "Loader",
    "Loss",
    "Model",
    "ModelName",
    "ModelSource",
    "Network",
    "Objective",
    "Optimizer",
    "Parallel",
    "Part",
    "Preset",
    "Processor",
    "Progress",
    "Projection",
    "Record",
    "Registry",
    "Regularizer",
    "Replica",
    "Request",
    "Row",
    "Schedule",
    "Score",
    "Source",
    "Spec",
    "SpecError",
    "Split",
    "State",
    "Statistics",
    "Task",
    "Tokenised",
    "Tokenizer",
    "TrainingSet",
    "Weight",
    "World",
    "as_table",
    "atomic_file",
    "build",
    "cache_folder",
    "check",
    "cli",
    "column_names",
    "cost",
    "declared_flops",
    "describe",
    "fingerprint",
    "get",
    "hookimpl",
    "inference",
    "init",
    "inline",
    "learned",
    "list_parts",
    "list_plugins",
    "load",
    "load_tokenizer",
    "locked_folder",
    "new_plugin",
    "option",
    "read_run",
    "records",
    "report",
    "schema",
    "testing",
    "train",
]
