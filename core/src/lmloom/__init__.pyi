from . import cli, testing
from ._api.atomic import atomic_file, locked_folder
from ._api.building import build
from ._api.checking import check
from ._api.cost import cost
from ._api.loading import load, load_tokenizer, read_run
from ._api.model import Model
from ._api.parts import describe, get, list_parts, list_plugins, schema
from ._api.starter import init
from ._api.training import train
from ._config.serialize import as_table, fingerprint
from ._config.spec import Spec
from ._data.examples import ExampleDataset
from ._data.fitting import Limit
from ._data.records import Record, column_names, records
from ._devkit.scaffold import new_plugin
from ._errors import Diverged, Interrupted, LmloomError, SpecError
from ._inference.decoding import Decoder, Frontier, Hypothesis, Processor
from ._inference.engine import Engine, Generation, Request
from ._inference.scoring import Score
from ._interfaces.adapter import Adapter
from ._interfaces.batch import Batch, Layout, Loss
from ._interfaces.blueprint import Blueprint
from ._interfaces.budget import Budget
from ._interfaces.callback import Callback, Progress
from ._interfaces.command import Command
from ._interfaces.conversation import Conversation
from ._interfaces.corpus import Corpus, Split, Tokenised, TrainingSet
from ._interfaces.data import Data, Document
from ._interfaces.embedding import Embedding
from ._interfaces.encoder import Encoder
from ._interfaces.evaluator import Evaluator
from ._interfaces.example import Example, ExampleData
from ._interfaces.flops import FlopMeter, declared_flops
from ._interfaces.head import Framing, Head, Row
from ._interfaces.loader import Dataset, Loader
from ._interfaces.mixture import MixedData
from ._interfaces.model_source import ModelName, ModelSource
from ._interfaces.objective import Objective
from ._interfaces.optimizer import Optimizer, Weight
from ._interfaces.parallel import Launch, Parallel, Replica
from ._interfaces.part import Part, inline, learned, option
from ._interfaces.preset import Preset, Statistics
from ._interfaces.projection import Projection
from ._interfaces.regularizer import Regularizer
from ._interfaces.reports import report
from ._interfaces.schedule import Schedule
from ._interfaces.source import Files, Source
from ._interfaces.state import Carry, State
from ._interfaces.task import Task
from ._interfaces.tokenizer import Tokenizer
from ._model.kernels import Kernels
from ._model.network import Network, inference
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
    "ExampleDataset",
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
    "Limit",
    "LmloomError",
    "Loader",
    "Loss",
    "MixedData",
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
