"""A run, as users hold it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedloom.analysis.summary import summarize
from fedloom.config import AnalysisOptions, validate
from fedloom.runs.folder import RunFolder
from fedloom.runs.locations import Location


class Run:
    """A run folder. Each call reads the folder anew, so it follows a run that is still going."""

    def __init__(self, path: Location) -> None:
        self.path = Path(path).absolute()
        self._folder = RunFolder(self.path)
        self._folder.manifest()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def summary(self) -> dict[str, Any]:
        """What `fedloom show --json` prints."""
        return summarize(self._folder)

    # torch takes seconds to import, and a summary needs none of it.

    def predict(
        self, texts: str | Iterable[Any], *, device: str = "auto", redact: bool = False, **generating: Any
    ) -> list[dict[str, Any]]:
        """For each text, what the best model makes of it: a `label`, `labels`, `spans` or an `output`.

        An item is a string, two of them for a run with `pair`, or a list of messages for a run on chats. A frame or
        a dataset is read by the training file's columns.
        `generating` takes `beams`, `max_new_tokens` and the like.
        """
        from fedloom.api.predict import predict

        return list(predict(self._folder, texts, generating, device, redact))

    def evaluate(self, data: object, *, device: str = "auto", quiet: bool = False, **options: Any) -> dict[str, Any]:
        """Score the best model on a file, a frame or a dataset. `options` say how to read it, and how to write."""
        from fedloom.api.predict import evaluate

        return evaluate(self._folder, data, options, device, quiet)

    def export(self, folder: Location, *, adapter: bool = False, client: str | None = None) -> Path:
        """Write the best model to a new folder, in Hugging Face's format; or, after LoRA, its adapter in peft's.

        With `client` it is that client's personal model.
        """
        from fedloom.api.export import export

        return export(self._folder, Path(folder), adapter, client)

    def analyze(
        self, *, data: object = None, val: object = None, test: object = None, quiet: bool = False, **options: Any
    ) -> dict[str, Any]:
        """What `fedloom analyze --json` prints. `data`, `val` and `test` are as for `resume`."""
        from fedloom.api.analyze import analyze

        return analyze(
            self._folder, validate(AnalysisOptions, options), {"data": data, "val": val, "test": test}, quiet
        )
