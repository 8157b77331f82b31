"""A study's file. docs/how-to/studies.md describes it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from fedloom.config import AnalysisOptions, Config
from fedloom.errors import FedloomError, quoted_list, suggestion
from fedloom.runs.config_file import read_versioned
from fedloom.studies.metrics import MEASURES

Size = Literal["quick", "paper"]
Settings = dict[str, Any]  # options of `train`, and those of its pooled baseline under "pooled"
RECIPES = Path(__file__).parent / "recipes"
_VERSION = 1


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Count(_Part):
    parties: list[int] = Field(min_length=1)
    rows: list[PositiveInt] = Field(min_length=1)

    @model_validator(mode="after")
    def _has_pairs(self) -> Self:
        if min(self.parties) < 2:
            raise ValueError("counting takes at least 2 parties")
        return self


class Table(_Part):
    title: str = ""
    grid: list[Settings] = []
    count: list[Count] = []
    report: list[str] = Field(["score"], min_length=1)
    x: str | None = None
    panels: str | None = None

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if bool(self.grid) == bool(self.count):
            raise ValueError("a table needs [[table.grid]] or else [[table.count]]")
        if self.count and "report" in self.model_fields_set:
            raise ValueError("a table of counts reports seconds and bytes. Leave `report` out")
        for name in set(self.report) - MEASURES.keys():
            raise ValueError(
                f"{name!r} cannot be reported.{suggestion(name, MEASURES)} Give {quoted_list(MEASURES, 99)}"
            )
        return self


class StudySpec(_Part):
    title: str = ""
    about: str = ""
    seeds: list[NonNegativeInt] = Field([0], min_length=1)
    keep: Literal["scores", "model", "all"] = "model"
    files: dict[str, str] = {}  # what the data folder must hold, and where each is published
    base: Settings = {}
    choices: dict[str, dict[str, Settings]] = {}
    analyze: Settings = {}
    table: list[Table] = Field(min_length=1)

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is given twice, and would count as two runs")
        for name in self.choices.keys() & {*Config.model_fields, "pooled", "search"}:
            raise ValueError(f"[choices.{name}] has an option's name. Call it {name.title()!r}")
        for key, value in self.base.items():
            is_single = key in Config.model_fields and Config.model_fields[key].default != []
            if key == "search" or (is_single and isinstance(value, list)):
                raise ValueError(f"[base] has one value for each option. Move `{key}` into a [[table.grid]]")
        if self.analyze.keys() - {"most_clients", "mauve_model", "mauve_rows"}:
            raise ValueError("[analyze] takes most_clients, mauve_model and mauve_rows")
        AnalysisOptions(**self.analyze, mauve=True)
        return self


def recipes() -> Iterator[Path]:
    return iter(sorted(RECIPES.glob("*.toml")))


def find(name: str) -> Path:
    """A recipe's name is taken before a file's, so that a command means the same in every folder."""
    known = {path.stem: path for path in recipes()}
    if name not in known and not Path(name).expanduser().is_file():
        remedy = suggestion(name, known) or " `fedloom study --list` gives the recipes."
        raise FedloomError(f"{name!r} is neither a recipe nor a file.{remedy}")
    return known.get(name) or Path(name).expanduser().absolute()


def read_spec(path: Path, size: Size) -> StudySpec:
    stored = read_versioned(path, _VERSION, "study")
    try:
        return StudySpec.model_validate(_sized(stored, size) | _choices(stored, size))
    except ValidationError as error:
        fault = error.errors()[0]
        place = " ".join(str(part + 1) if isinstance(part, int) else part for part in fault["loc"])
        is_part = isinstance(fault["input"], dict)
        reason = {
            "extra_forbidden": "a study has no such key. Options of `train` go under [base]",
            "missing": "it is missing",
            "list_type": "it should be a list"
            + (". A table or a grid has double brackets, as in [[table.grid]]" if is_part else ", in square brackets"),
        }.get(fault["type"], fault["msg"].removeprefix("Value error, ").replace("Input should", "it should"))
        raise FedloomError(f"In {path}{f', at {place}' * bool(place)}: {reason}.") from None


def _choices(stored: dict[str, Any], size: Size) -> dict[str, Any]:
    """A choice may have a size's name."""
    axes = stored.get("choices")
    if not isinstance(axes, dict) or not all(isinstance(each, dict) for each in axes.values()):
        return {}
    return {
        "choices": {axis: {name: _sized(own, size) or {} for name, own in each.items()} for axis, each in axes.items()}
    }


def _sized(value: Any, size: Size) -> Any:
    """A value such as `{quick = 3, paper = 30}` becomes that of this size, and is left out if it has none."""
    if isinstance(value, list):
        return [part for each in value if (part := _sized(each, size)) is not None]
    if not isinstance(value, dict):
        return value
    if value and value.keys() <= set(get_args(Size)):
        return _sized(value.get(size), size)
    return {key: part for key, each in value.items() if (part := _sized(each, size)) is not None}
