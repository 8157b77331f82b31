"""The one schema behind the TOML file, the flags, the Python keywords and the reference page."""

from fedloom.config.analysis import AnalysisOptions
from fedloom.config.data import IN_MEMORY, SPLITS, DataOptions, ReadOptions, Split, TaskName
from fedloom.config.fields import Options, Repeated, flag, option_name, validate
from fedloom.config.schema import Config
from fedloom.config.training import EvaluateOptions, GenerationOptions, PredictOptions

__all__ = [
    "IN_MEMORY",
    "SPLITS",
    "AnalysisOptions",
    "Config",
    "DataOptions",
    "EvaluateOptions",
    "GenerationOptions",
    "Options",
    "PredictOptions",
    "ReadOptions",
    "Repeated",
    "Split",
    "TaskName",
    "flag",
    "option_name",
    "validate",
]
