from . import cli, testing
from ._errors import Interrupted, LmloomError, SpecError
from ._files.records import Record, column_names, records
from ._files.sources import Source
from ._inference.frontier import Frontier, Hypothesis
from ._inference.generation import Generation
from ._inference.scoring import Score
from ._interfaces.batch import Batch, Layout, Loss
from ._interfaces.blueprint import Blueprint
from ._interfaces.callback import Callback, Progress
from ._interfaces.command import Command
from ._interfaces.data import Data, Document
from ._interfaces.decoder import Decoder
from ._interfaces.encoder import Encoder
from ._interfaces.evaluator import Evaluator
from ._interfaces.example import Example, ExampleData
from ._interfaces.model_source import ModelName, ModelSource
from ._interfaces.objective import Objective
from ._interfaces.optimizer import Optimizer, Weight
from ._interfaces.part import Part, learned, option
from ._interfaces.preset import Preset, Statistics
from ._interfaces.projection import Projection
from ._interfaces.regularizer import Regularizer
from ._interfaces.reports import report
from ._interfaces.schedule import Schedule
from ._interfaces.state import State
from ._interfaces.task import Task
from ._interfaces.tokenizer import Tokenizer
from ._loading import load, load_tokenizer, read_run
from ._model import Model
from ._network.network import Network, inference
from ._parts import describe, get, list_parts, list_plugins, schema
from ._registry.catalog import Registry
from ._registry.discovery import hookimpl
from ._runs import build, check, train
from ._scaffold.writer import new_plugin
from ._spec.schema import Spec
from ._spec.write import as_table
from ._starter import init

__all__ = [
    "Batch",
    "Blueprint",
    "Callback",
    "Command",
    "Data",
    "Decoder",
    "Document",
    "Encoder",
    "Evaluator",
    "Example",
    "ExampleData",
    "Frontier",
    "Generation",
    "Hypothesis",
    "Interrupted",
    "Layout",
    "LmloomError",
    "Loss",
    "Model",
    "ModelName",
    "ModelSource",
    "Network",
    "Objective",
    "Optimizer",
    "Part",
    "Preset",
    "Progress",
    "Projection",
    "Record",
    "Registry",
    "Regularizer",
    "Schedule",
    "Score",
    "Source",
    "Spec",
    "SpecError",
    "State",
    "Statistics",
    "Task",
    "Tokenizer",
    "Weight",
    "as_table",
    "build",
    "check",
    "cli",
    "column_names",
    "describe",
    "get",
    "hookimpl",
    "inference",
    "init",
    "learned",
    "list_parts",
    "list_plugins",
    "load",
    "load_tokenizer",
    "new_plugin",
    "option",
    "read_run",
    "records",
    "report",
    "schema",
    "testing",
    "train",
]
