"""A site's own copy of the global model in low-rank rounds. It follows the log of sums, and is sent no weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fedloom.algorithms.replica import has_drifted
from fedloom.client.client import Client
from fedloom.client.low_rank import LowRankClient
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.errors import DamagedFileError
from fedloom.privacy.channel import Refusal
from fedloom.protocol.base import Request
from fedloom.protocol.messages import SumLeftFactors, Train
from fedloom.protocol.sums import PRETRAINED, FromSums, RightSum
from fedloom.reporting.progress import Progress
from fedloom.runs import checkpoints
from fedloom.runs.files import make_private_folder, wrap_io_errors
from fedloom.runs.time_budget import TimeBudget
from fedloom.sites.site.sum_store import Fetch, SumStore

_FOLDER = "sums"  # in the run's state
_CHECKPOINT = "checkpoint.safetensors"


class ModelCopy:
    """Computes the model that a request names.

    Its checkpoint is saved on a time budget. After a restart it applies the later sums again, and computes its own
    gradients of those rounds again to rebuild its error. Nothing of that is sent.
    """

    def __init__(
        self, client: Client, config: Config, pretrained: Tensor, state_folder: Path, progress: Progress
    ) -> None:
        self._client = client
        self._config = config
        self._pretrained = pretrained
        self._folder = state_folder / _FOLDER
        self._progress = progress
        self._store = SumStore(self._folder)
        self._budget = TimeBudget()
        self._last_sum: str | None = None  # where the replica stands, if it stands anywhere
        self._has_error = False  # whether the error is up to date, so that the site can train

    def with_weights(self, message: FromSums, fetch: Fetch) -> Request:
        """Bring the copy to the entry that the message names, and return its request with the copy's weights."""
        self._check_plan(message.plan)
        names = self._store.names_up_to(message.last_sum, fetch)
        trains = isinstance(message.request, Train)
        if self._last_sum not in names or (trains and not self._has_error):
            self._start_again(message.plan, trains)
            self._load_checkpoint(message.plan, names)
        self._catch_up(names, fetch)

        if has_drifted(self._low_rank.replica.weights, message.checksums):
            self._progress.say("The site's copy of the model differs from the server's. Computing it again.")
            self._start_again(message.plan, trains)
            self._catch_up(names, fetch)
            if has_drifted(self._low_rank.replica.weights, message.checksums):
                raise Refusal("the sums do not give the server's model on its machine, so use --compress none")

        if isinstance(message.request, SumLeftFactors) and self._budget.is_due():
            self._save_checkpoint()
        request: Any = message.request
        with_weights: Request = replace(request, weights=self._low_rank.replica.weights)
        return with_weights

    def free(self) -> None:
        """Free the copy, once the site has the final model. Its files stay, since the run may be given more rounds."""
        self._client.low_rank = None
        self._last_sum = None

    @property
    def _low_rank(self) -> LowRankClient:
        assert self._client.low_rank
        return self._client.low_rank

    def _check_plan(self, plan: Plan) -> None:
        """Refuse a plan that is not one of plain low-rank rounds, or a job whose gradients must be noised or masked.

        The site computes gradients by the plans in the log, and its error would carry them into later replies.
        """
        is_plain = plan.algorithm_info.sends_gradient and plan.dp == "none"
        if not plan.rank or not is_plain or not self._config.allows_low_rank:
            raise Refusal("the run's rounds are not low-rank")

    def _start_again(self, plan: Plan, trains: bool) -> None:
        self._client.begin_low_rank(plan, self._pretrained.clone())
        self._last_sum = PRETRAINED
        self._has_error = trains

    def _catch_up(self, names: list[str], fetch: Fetch) -> None:
        assert self._last_sum is not None
        for name in names[names.index(self._last_sum) + 1 :]:
            entry = self._store.entry(name, fetch)
            if isinstance(entry, RightSum):
                self._check_plan(entry.plan)
            self._last_sum = None  # should this fail half way
            self._low_rank.apply(entry, updates_error=self._has_error)
            self._last_sum = name

    def _checkpoint_tensors(self) -> dict[str, Tensor]:
        replica = self._low_rank.replica
        return {"weights": replica.weights, **replica.state}

    def _save_checkpoint(self) -> None:
        with self._budget.saving(), wrap_io_errors(self._folder):
            make_private_folder(self._folder)
            checkpoints.save(self._folder / _CHECKPOINT, self._checkpoint_tensors(), {"last_sum": self._last_sum})

    def _load_checkpoint(self, plan: Plan, names: list[str]) -> None:
        """Go on from the checkpoint, if there is one that is intact and that leads to the last of these entries."""
        path = self._folder / _CHECKPOINT
        if not path.exists():
            return
        try:
            last_sum = checkpoints.verify(path)["last_sum"]
            if last_sum in names:
                checkpoints.load_into(path, self._checkpoint_tensors())
                self._last_sum = last_sum
        except DamagedFileError as damage:
            self._progress.say(f"{damage.finding} Computing the model from the sums alone.")
            self._start_again(plan, self._has_error)
