"""The one schema behind the TOML file, the flags, the Python keywords and the reference page."""

from fedloom.config.analysis import Analyzing
from fedloom.config.data import IN_MEMORY, SPLITS, Dealing, Reading, Split, TaskName
from fedloom.config.fields import Options, Repeated, flag, option_name, validate
from fedloom.config.machine import Config
from fedloom.config.training import Applying, Generating

__all__ = [
    "IN_MEMORY",
    "SPLITS",
    "Analyzing",
    "Applying",
    "Config",
    "Dealing",
    "Generating",
    "Options",
    "Reading",
    "Repeated",
    "Split",
    "TaskName",
    "flag",
    "option_name",
    "validate",
]
