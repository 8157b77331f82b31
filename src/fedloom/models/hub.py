"""Find a model's files in a folder, in Hugging Face's cache, or on the hub, in that order."""

import errno
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError

from fedloom.errors import FedloomError, OutOfMemoryError, as_os_error, is_out_of_memory
from fedloom.models.process_settings import environment_defaults

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

_CONFIG_FILE = "config.json"  # every model has one, so it stands for the model in look-ups
_PROBE_SECONDS = 1.0
# The hub's client imports HTTPError from httpx or from httpx2, by its version.
_NETWORK_ERRORS = (hub_errors.HTTPError, ConnectionError)  # type: ignore[attr-defined]
_SETTINGS_LOCK = threading.RLock()  # held while `_without_side_requests` has changed the process's settings


@dataclass(frozen=True)
class Source:
    """Where a model comes from."""

    name: str  # a folder, or a name on the hub
    revision: str | None = None  # a branch, a tag or a commit hash; a folder has none
    option: str = "--model"  # the option that gave the name, for messages

    @property
    def is_folder(self) -> bool:
        """Return whether the name is that of a local folder."""
        return Path(self.name).is_dir()


def cached_commit(source: Source) -> str | None:
    """Return the commit hash that the cache holds for a hub model's revision, if any. It makes no request."""
    try:
        path = huggingface_hub.try_to_load_from_cache(source.name, _CONFIG_FILE, revision=source.revision)
    except hub_errors.HFValidationError:  # not a name that the hub could have
        return None
    if not isinstance(path, str):
        return None
    return Path(path).parent.name  # snapshots/<commit>/config.json


def resolve_commit(source: Source) -> str | None:
    """Return the commit hash of a hub model's revision, or None for a folder. The hub is asked only if not cached."""
    if source.is_folder:
        return None
    if Path(source.name).is_absolute():
        raise FedloomError(
            f"There is no model folder {source.name}. Give {source.option} a folder or a name on huggingface.co."
        )
    with _without_side_requests(), _explaining_errors(source):
        commit = cached_commit(source)
        if commit is not None:
            return commit
        path = huggingface_hub.hf_hub_download(source.name, _CONFIG_FILE, revision=source.revision)
    return Path(path).parent.name


def fetch(source: Source, load: Callable[..., Loaded], optional_files: Sequence[str] = ()) -> Loaded:
    """Call `load` on the cached files, and download only if they are not enough.

    `load` takes the keywords `revision` and `local_files_only` of `from_pretrained`. `optional_files` are those that
    it would do without in silence, such as a chat template, so that its success does not show a complete cache.
    """
    commit = resolve_commit(source)
    with _without_side_requests(), _explaining_errors(source):
        if commit is None:
            return load(revision=None, local_files_only=True)
        if not _should_download(source.name, commit, optional_files):
            try:
                return load(revision=commit, local_files_only=True)
            except Exception as error:
                # A missing file raises any of several types, by tokenizer. A download repairs nothing else.
                is_damaged = any(isinstance(cause, SafetensorError | JSONDecodeError) for cause in _causes(error))
                if is_damaged or is_out_of_memory(error):
                    raise
        # transformers would wait for a dead hub once for each file, and report a refusal as a missing file.
        _check_hub_serves(source.name, commit, retry_on_errors=True)
        loaded = load(revision=commit, local_files_only=False)
        if _unknown_files(source.name, commit, optional_files):
            _cache_file_list(source.name, commit)
        return loaded


def remedy_for_change(source: Source) -> str:
    """Return how to get back the model that a stored run began with."""
    if source.is_folder:
        return "Restore that folder, or set `model` in the run's config.toml to a copy of the original."
    if source.revision is not None:
        return f"Undo any change to `revision` in the run's config.toml, or run `{_redownload_command(source)}`."
    remedy = (
        'Add the line revision = "COMMIT" to the run\'s config.toml, with the commit of that time from '
        f"https://huggingface.co/{source.name}/commits/main."
    )
    current = cached_commit(source)
    earlier = [
        revision.commit_hash
        for repo in huggingface_hub.scan_cache_dir().repos
        if repo.repo_id == source.name
        for revision in repo.revisions
        if revision.commit_hash != current
    ]
    if earlier:
        remedy += f" The cache also holds {', '.join(sorted(earlier))}."
    return remedy


def _redownload_command(source: Source) -> str:
    """Return the command that replaces a model's cached files."""
    return f"hf download {source.name} --revision {source.revision or 'main'} --force-download"


def _should_download(name: str, commit: str, optional_files: Sequence[str]) -> bool:
    """Return whether the hub may have some of `optional_files` that the cache lacks."""
    unknown = _unknown_files(name, commit, optional_files)
    if not unknown:
        return False
    with suppress(hub_errors.CachedRepoTreeNotFoundError):  # `hf download` keeps the list of all files
        listed = {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)}
        return not listed.isdisjoint(unknown)
    if huggingface_hub.is_offline_mode():
        return False
    try:
        _check_hub_serves(name, commit, timeout=_PROBE_SECONDS)
    except _NETWORK_ERRORS:
        logger.warning(
            "The hub does not answer, so %s is loaded from the cache without %s, which it may or may not have.",
            name,
            ", ".join(unknown),
        )
        return False
    return True


def _unknown_files(name: str, commit: str, files: Sequence[str]) -> list[str]:
    """Return those of `files` that are neither cached nor recorded as absent from the hub."""
    return [file for file in files if huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is None]


def _cache_file_list(name: str, commit: str) -> None:
    """Keep the list of a commit's files, so that the next load need not ask.

    The cache records a file as absent only if the 404 names the commit, which that of a mirror may not.
    """
    with suppress(*_NETWORK_ERRORS), disable_progress_bars():
        huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=_CONFIG_FILE)


def _check_hub_serves(name: str, commit: str, **options: Any) -> None:
    """Raise the hub's own error unless it serves this commit."""
    url = huggingface_hub.hf_hub_url(name, _CONFIG_FILE, revision=commit)
    huggingface_hub.get_hf_file_metadata(url, **options)


@contextmanager
def _without_side_requests() -> Iterator[None]:
    """Turn off the hub's telemetry, and transformers' request to convert a model's weights on the hub.

    Fetching a model should do nothing else on the network. Neither library takes an argument for this.
    """
    constants = huggingface_hub.constants
    with _SETTINGS_LOCK, environment_defaults({"DISABLE_SAFETENSORS_CONVERSION": "1"}):
        was_disabled = constants.HF_HUB_DISABLE_TELEMETRY
        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = was_disabled


@contextmanager
def _explaining_errors(source: Source) -> Iterator[None]:
    """Turn any failure into a `FedloomError`. The hub, safetensors and each tokenizer raise types of their own."""
    try:
        yield
    except FedloomError:
        raise
    except Exception as error:
        for cause in _causes(error):
            if is_out_of_memory(cause):
                raise OutOfMemoryError(
                    f"Memory ran out while {source.name!r} was loaded. Free some, or use a smaller model."
                ) from error
        raise FedloomError(f"Cannot load the model {source.name!r}: {_cause_and_remedy(source, error)}") from error


def _cause_and_remedy(source: Source, error: BaseException) -> str:
    """Return the end of a message that says why a model did not load, and what to do."""
    chain = _causes(error)
    name = source.name

    def is_caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in chain)

    error_numbers = {os_error.errno for os_error in map(as_os_error, chain) if os_error is not None}
    if error_numbers & {errno.ENOSPC, errno.EDQUOT}:
        return "the disk is full. Free some space, or set HF_HOME to a folder on another disk."
    lines = str(error).strip().splitlines() or [type(error).__name__]
    summary = lines[0].rstrip(".")
    if is_caused_by(ImportError):
        return f"{summary}. Install the package that it needs, or give {source.option} another model."
    if source.is_folder:
        return (
            f"{summary}. Give {source.option} a folder that save_pretrained wrote, with the model's config, weights "
            "and tokenizer."
        )
    if is_caused_by(hub_errors.GatedRepoError):
        return (
            f"it is gated. Accept its licence at https://huggingface.co/{name}, then log in with `hf auth login`, "
            "or set HF_TOKEN to a token of that account."
        )
    if is_caused_by(hub_errors.RevisionNotFoundError):
        return f"it has no revision {source.revision!r}. Give --revision a branch, tag or commit of this model."
    if is_caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        return (
            f"there is no such folder, and the hub shows no such model. Check the name that {source.option} gives. "
            "For a private model, log in with `hf auth login` or set HF_TOKEN."
        )
    if error_numbers & {errno.EACCES, errno.EROFS}:
        return "the cache is not accessible. Set HF_HOME to a folder that you can read and write."
    if is_caused_by(hub_errors.RemoteEntryNotFoundError):
        return f"the hub lacks one of its files. Give {source.option} a model in transformers' format."
    if is_caused_by(*_NETWORK_ERRORS, hub_errors.LocalEntryNotFoundError):
        if huggingface_hub.is_offline_mode():
            obstacle = "HF_HUB_OFFLINE forbids a download. Download it first"
        else:
            obstacle = f"the connection to {huggingface_hub.constants.ENDPOINT} fails or is refused. Try again later"
        return f"the cache has no whole copy of it, and {obstacle}, or give {source.option} a folder with the model."
    return (
        f"{summary}. If its cached files are damaged, `{_redownload_command(source)}` replaces them. "
        f"Otherwise give {source.option} another model."
    )


def _causes(error: BaseException | None) -> list[BaseException]:
    """Return the error and those that it was raised from."""
    chain = []
    while error is not None:
        chain.append(error)
        error = error.__cause__
    return chain
