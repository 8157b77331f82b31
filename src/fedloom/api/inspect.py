"""Show how data would be read and partitioned."""

from pathlib import Path
from typing import Any

from fedloom.runs.locations import Location
from fedloom.simulation.inputs import gather_inputs
from fedloom.training.inspection import inspect_inputs


def inspect(
    data: object = None, *, config: Location | None = None, save_partition: Location | None = None, **options: Any
) -> dict[str, Any]:
    """Read and partition data as `train` would, and describe the result. No model's weights are loaded.

    Args:
        data: A path, a pandas frame, a Hugging Face dataset, or a list of them with one client each. A dict of
            them names its clients.
        config: A TOML file of options.
        save_partition: A new file to write each row's client to. `partition="file:PATH"` reads it.
        **options: Those of `train`. They override the ones in `config`.

    Returns:
        What `fedloom inspect --json` prints: the task, the labels, each client's rows, the lengths, a site's
        traffic, and warnings.

    Raises:
        FedloomError: If an option is wrong, or the data cannot be read.
    """
    partition_path = None if save_partition is None else Path(save_partition)
    return inspect_inputs(gather_inputs(data, config, options), partition_path)
