"""Flags made from the configuration's schema."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_type_hints

import typer

from fedloom.config import Options, Repeated, flag
from fedloom.config.fields import explanation, metavar, section_of

Command = TypeVar("Command", bound=Callable[..., None])


def with_flags(schema: type[Options], without: tuple[str, ...] = ("data",)) -> Callable[[Command], Command]:
    """Give a command a flag for each option, passed to its `**options`.

    Values stay strings and default to None, so the schema alone checks them and a file's values are not overridden.
    """
    hints = get_type_hints(schema, include_extras=True)

    def parameter(key: str) -> inspect.Parameter:
        is_switch = schema.model_fields[key].annotation is bool
        kind: Any = bool if is_switch else list[str] if hints[key] == Repeated else str
        option = typer.Option(
            f"{flag(key)}/{flag('no_' + key)}" if is_switch else flag(key),
            metavar=metavar(schema, key) or None,
            help=explanation(schema, key),
            rich_help_panel=section_of(schema, key),
            show_default=False,
        )
        return inspect.Parameter(
            key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
        )

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = own + [parameter(key) for key in schema.model_fields if key not in without]
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate
