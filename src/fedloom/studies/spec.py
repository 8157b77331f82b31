"""Find, read and validate a study's TOML file. docs/how-to/studies.md describes the format."""

from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from fedloom.config import AnalysisOptions, Config
from fedloom.errors import FedloomError, quoted_list, suggestion
from fedloom.runs.config_file import read_versioned
from fedloom.studies.metrics import METRICS

Size = Literal["quick", "paper"]
Settings = dict[str, Any]  # options of `train`, and those of its pooled baseline under "pooled"
RECIPES = Path(__file__).parent / "recipes"
_VERSION = 1


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class CountSpec(_StrictModel):
    """A `[[table.count]]`: the sizes at which the private duplicate count is timed."""

    parties: list[int] = Field(min_length=1)
    rows: list[PositiveInt] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if min(self.parties) < 2:
            raise ValueError("counting takes at least 2 parties")
        return self


class TableSpec(_StrictModel):
    """A `[[table]]`: the grids that give its rows, the metrics that it reports, and the axes of its plot."""

    title: str = ""
    grid: list[Settings] = []
    count: list[CountSpec] = []
    report: list[str] = Field(["score"], min_length=1)
    x: str | None = None
    panels: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.grid) == bool(self.count):
            raise ValueError("a table needs [[table.grid]] or else [[table.count]]")
        if self.count and "report" in self.model_fields_set:
            raise ValueError("a table of counts reports seconds and bytes. Leave `report` out")
        for name in self.report:
            if name not in METRICS:
                hint = suggestion(name, METRICS)
                raise ValueError(f"{name!r} cannot be reported.{hint} Give {quoted_list(METRICS, 99)}")
        return self


class StudySpec(_StrictModel):
    """A study's whole file, at one size."""

    title: str = ""
    about: str = ""
    seeds: list[NonNegativeInt] = Field([0], min_length=1)
    keep: Literal["scores", "model", "all"] = "model"
    files: dict[str, str] = {}  # what the data folder must hold, and where each file is published
    base: Settings = {}
    choices: dict[str, dict[str, Settings]] = {}  # named bundles of options, by axis and then by name
    analyze: Settings = {}
    table: list[TableSpec] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is given twice, and would count as two runs")
        for axis in self.choices:
            if axis in Config.model_fields or axis in ("pooled", "search"):
                raise ValueError(f"[choices.{axis}] has an option's name. Call it {axis.title()!r}")
        for key, value in self.base.items():
            takes_one_value = key in Config.model_fields and Config.model_fields[key].default != []
            if key == "search" or (takes_one_value and isinstance(value, list)):
                raise ValueError(f"[base] has one value for each option. Move `{key}` into a [[table.grid]]")
        if self.analyze.keys() - {"most_clients", "mauve_model", "mauve_rows"}:
            raise ValueError("[analyze] takes most_clients, mauve_model and mauve_rows")
        AnalysisOptions(**self.analyze, mauve=True)
        return self


def recipes() -> list[Path]:
    """Return the files of the studies that ship with fedloom."""
    return sorted(RECIPES.glob("*.toml"))


def find_spec_file(name: str) -> Path:
    """Return the path of a recipe or a file. A recipe comes first, so that a command means the same in every folder."""
    recipe_paths = {path.stem: path for path in recipes()}
    if name in recipe_paths:
        return recipe_paths[name]
    path = Path(name).expanduser()
    if not path.is_file():
        remedy = suggestion(name, recipe_paths) or " `fedloom study --list` gives the recipes."
        raise FedloomError(f"{name!r} is neither a recipe nor a file.{remedy}")
    return path.absolute()


def read_spec(path: Path, size: Size) -> StudySpec:
    """Read a study's file at this size, and raise an error that names the first mistake in it."""
    _, document = read_versioned(path, _VERSION, "study")
    try:
        return StudySpec.model_validate(_select_size(document, size) | _select_size_in_choices(document, size))
    except ValidationError as error:
        raise FedloomError(_describe_first_error(path, error)) from None


def _describe_first_error(path: Path, error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "extra_forbidden":
        reason = "a study has no such key. Options of `train` go under [base]"
    elif first["type"] == "missing":
        reason = "it is missing"
    elif first["type"] == "list_type" and isinstance(first["input"], dict):
        reason = "it should be a list. A table or a grid has double brackets, as in [[table.grid]]"
    elif first["type"] == "list_type":
        reason = "it should be a list, in square brackets"
    else:
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    location = " ".join(str(part + 1) if isinstance(part, int) else part for part in first["loc"])
    if location:
        return f"In {path}, at {location}: {reason}."
    return f"In {path}: {reason}."


def _select_size(value: Any, size: Size) -> Any:
    """Replace each value such as `{quick = 3, paper = 30}` by that of this size, or leave it out if it has none."""
    if isinstance(value, list):
        items = [_select_size(item, size) for item in value]
        return [item for item in items if item is not None]
    if not isinstance(value, dict):
        return value
    if value and value.keys() <= set(get_args(Size)):
        return _select_size(value.get(size), size)
    entries = {key: _select_size(item, size) for key, item in value.items()}
    return {key: item for key, item in entries.items() if item is not None}


def _select_size_in_choices(document: dict[str, Any], size: Size) -> dict[str, Any]:
    """Select the size only within each choice, since a choice may itself be named `quick` or `paper`."""
    axes = document.get("choices")
    if not isinstance(axes, dict) or not all(isinstance(choices, dict) for choices in axes.values()):
        return {}
    selected = {}
    for axis, choices in axes.items():
        selected[axis] = {name: _select_size(settings, size) or {} for name, settings in choices.items()}
    return {"choices": selected}
