"""All that the page can ask. These are no public interface: the page and they ship together, and change together."""

import re
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt, validate_call

from fedloom.config import Split
from fedloom.errors import FedloomError
from fedloom.runs.locations import new_folder
from fedloom.web.launcher import Launches
from fedloom.web.run_store import RunStore
from fedloom.web.snapshots import reading, snapshot
from fedloom.web.views import form
from fedloom.web.views.form import Values
from fedloom.web.views.overview import overview
from fedloom.web.views.rounds import round_view
from fedloom.web.views.run_list import list_runs
from fedloom.web.views.studies import list_studies, study_view

if TYPE_CHECKING:
    from fedloom.web.model_cache import ModelCache

# Whatever reads rows or runs a model is imported where it is needed, since the page should open before torch has.

UPLOAD_LIMIT = 10**9  # bytes
Answer = dict[str, Any]
_ONE_MODEL_AT_A_TIME = threading.Lock()


class Endpoints:
    """Each public method answers the request of its name."""

    def __init__(self, shelf: RunStore) -> None:
        self._shelf, self._launches = shelf, Launches(shelf)

    @validate_call
    def runs(self) -> Answer:
        shelf = self._shelf
        return {"folder": str(shelf.root), "runs": list_runs(shelf, self._launches), "studies": list_studies(shelf)}

    @validate_call
    def study(self, study: str) -> Answer:
        return study_view(self._shelf, study)

    @validate_call
    def run(self, run: str) -> Answer:
        with reading(folder := self._shelf.run(run)):
            return overview(snapshot(folder)) | {"name": run}

    @validate_call
    def round(self, run: str, round: int) -> Answer:
        with reading(folder := self._shelf.run(run)):
            return round_view(snapshot(folder), round)

    @validate_call
    def form(self) -> Answer:
        return {"fields": form.fields(), "files": form.data_files(self._shelf), "upload_limit": UPLOAD_LIMIT}

    @validate_call
    def command(self, values: Values, name: str = "") -> Answer:
        form.checked(values, self._shelf)
        out = ["--out", str(self._new_folder(name))] if name else []
        return {"command": shlex.join(["fedloom", "train", *form.arguments(values), *out])}

    @validate_call
    def preview(self, values: Values) -> Answer:
        from fedloom.api.inspect import describe_dataset
        from fedloom.simulation.inputs import Inputs

        return describe_dataset(*Inputs(form.checked(values, self._shelf), {}).load_dataset())

    @validate_call
    def start(self, values: Values, name: str = "") -> Answer:
        stem = re.sub(r"\W+", "-", Path(form.checked(values, self._shelf).data[0]).stem).strip("-")[:40] or "run"
        out = self._new_folder(name or new_folder(stem, self._shelf.root).name)
        self._launches.start(out.name, ["train", *form.arguments(values), "--out", str(out)], values)
        return {"run": out.name}

    @validate_call
    def resume(self, run: str, rounds: NonNegativeInt | None = None) -> Answer:
        folder = self._shelf.run(run)
        form.refuse_code(folder.config())
        more = [] if rounds is None else ["--rounds", str(rounds)]
        self._launches.start(self._shelf.name_of(folder), ["resume", str(folder.path), *more])
        return {}

    @validate_call
    def stop(self, run: str) -> Answer:
        self._launches.stop(run)
        return {}

    @validate_call
    def forget(self, run: str) -> Answer:
        self._launches.forget(run)
        return {}

    @validate_call
    def words(self, run: str, client: str | None = None) -> Answer:
        with self._bench(run) as bench:
            from fedloom.web.views.vocabulary import words

            return words(bench, client)

    @validate_call
    def mistakes(self, run: str, client: str | None = None, split: Split | None = None) -> Answer:
        with self._bench(run) as bench:
            from fedloom.web.views.errors import mistakes

            return mistakes(bench, client, split)

    @validate_call
    def predict(self, run: str, text: str, second: str = "") -> Answer:
        with self._bench(run) as bench:
            from fedloom.api.predict_inputs import as_corpus

            best, manifest = bench.best, bench.folder.manifest()
            has_pair = bool(manifest["sources"][0].get("pair"))
            return best.predict(as_corpus([(text, second) if has_pair else text], manifest["form"], has_pair))[0]

    @validate_call
    def opening(self, run: str) -> Answer:
        with self._bench(run) as bench:
            from fedloom.web.views.attention import opening_texts

            return opening_texts(bench)

    @validate_call
    def attention(self, run: str, text: str, second: str = "", client: str | None = None) -> Answer:
        with self._bench(run) as bench:
            from fedloom.web.views.attention import attention

            return attention(bench, client, text, second)

    @validate_call
    def vectors(
        self, run: str, text: str, place: tuple[int, int, int], second: str = "", client: str | None = None
    ) -> Answer:
        with self._bench(run) as bench:
            from fedloom.web.views.attention import vectors

            return vectors(bench, client, text, second, place)

    @contextmanager
    def _bench(self, run: str) -> Iterator["ModelCache"]:
        with _ONE_MODEL_AT_A_TIME:
            with reading(folder := self._shelf.run(run)):
                from fedloom.web.model_cache import model_cache

                bench = model_cache(snapshot(folder))
            yield bench

    def _new_folder(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w. -]{0,59}", name) or name == self._shelf.uploads.name:
            raise FedloomError(f"A run cannot be named {name!r}. Use up to 60 letters, digits, dots and dashes.")
        path = self._shelf.root / name
        is_empty_folder = path.is_dir() and not any(path.iterdir())  # as a run that could not begin leaves it
        if path.exists() and not is_empty_folder:
            raise FedloomError(f"{path} already exists. Give the run another name.")
        return path


NAMES = [name for name in vars(Endpoints) if not name.startswith("_")]
