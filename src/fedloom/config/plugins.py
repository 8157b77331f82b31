"""Load a researcher's own code, and report its errors as its own."""

import importlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError, PluginError, first_line, is_out_of_memory


@dataclass(frozen=True)
class Plugin:
    """The object that an option names as `module:Name`. The module is installed, or lies in the working folder."""

    option: str
    spec: str

    def __str__(self) -> str:
        return f"{self.option} {self.spec}"

    def load(self) -> Any:
        """Import the module, and return the object."""
        module_name, _, name = self.spec.partition(":")
        module = self._import(module_name)
        try:
            return reduce(getattr, name.split("."), module)
        except AttributeError as error:
            raise self._not_found(error) from error

    def file(self) -> str | None:
        """Return the path of the module's source, if it has one."""
        module_name = self.spec.partition(":")[0]
        self.load()
        return getattr(sys.modules[module_name], "__file__", None)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call the plug-in's code. Whatever it raises, even `SystemExit`, becomes a `PluginError`."""
        try:
            return function(*arguments)
        except FedloomError:  # from fedloom's code that the plug-in called
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):  # a smaller micro-batch may fit
                raise
            raise self._failed(error) from error

    def _import(self, module_name: str) -> object:
        original_path = list(sys.path)
        sys.path.append(str(Path.cwd()))
        try:
            return importlib.import_module(module_name)
        except (Exception, SystemExit) as error:
            # A module that the plug-in itself imports may be the one that is missing.
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                raise self._not_found(error) from error
            raise self._failed(error) from error
        finally:
            sys.path[:] = original_path

    def _not_found(self, error: Exception) -> FedloomError:
        module_name, _, name = self.spec.partition(":")
        return FedloomError(
            f"{self.option} cannot load {self.spec}: {first_line(error)}. "
            f"Put {module_name}.py in the working folder or on PYTHONPATH, with {name} defined at its top level."
        )

    def _failed(self, error: BaseException) -> PluginError:
        message = f"{self} raised {first_line(error)}. Fix the plug-in; its traceback is above."
        return PluginError(message, "".join(traceback.format_exception(error)))
