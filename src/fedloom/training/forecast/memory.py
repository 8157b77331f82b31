"""Forecast the memory that a run takes beyond what its process holds once the model and the rows are loaded.

The process keeps the memory that it frees (models/process_settings.py), so the peak is the most that any phase holds in
model-sized vectors, plus the most that any phase works in. benchmarks/forecasts.py compares this with real runs.
"""

import math

from fedloom.algorithms import diagnostics
from fedloom.algorithms.base import server_state_vectors
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.models import memory
from fedloom.models.flat_params import ParamLayout
from fedloom.runtimes.jobs import mean_group_tokens
from fedloom.simulation.simulation import Simulation, frozen_cache_tokens
from fedloom.training.forecast.disk import personal_bytes
from fedloom.training.forecast.record_bytes import results_bytes
from fedloom.training.forecast.sizes import (
    FP32_BYTES,
    FP64_BYTES,
    DataSizes,
    Sites,
    client_state_bytes,
    data_sizes,
    touched_weights,
)

_LATE_IMPORTS = 40e6  # modules and kernels that are loaded on first use
_FRAGMENTATION = 1.2  # passes of unequal sizes leave gaps in the heap
_BASELINE_BATCH = 32  # rows
_JSON_IN_MEMORY = 6  # Python's objects and the text made of them, over the file's size


def memory_to_come(config: Config, plan: Plan, simulation: Simulation, sites: Sites | None = None) -> float:
    """Return about how many more bytes the run's first process will take on its device.

    With `sites`, that process is their server, which trains no client.
    """
    runner = simulation.runner
    sizes = data_sizes(simulation, sites)
    total: float = _server_vectors(config, plan, simulation, sizes.is_simulated)
    if sizes.is_simulated:
        total += _client_vectors(plan, simulation, sizes)
        total += _frozen_cache(config, plan, simulation)
        total += _personal_models(config, simulation)
        working_memory = _simulation_working_memory(plan, simulation, sizes, has_baselines=config.baselines)
    else:
        if not plan.rank:
            total += 2 * FP32_BYTES * runner.layout.size  # the weights as a message, and the update that is being read
        working_memory = _server_working_memory(simulation)
    total += max(working_memory, _merged_model(config, simulation))
    if runner.device.type == "cpu":
        total += _LATE_IMPORTS + _diagnostics(plan, runner.layout, sizes)
        total += _JSON_IN_MEMORY * results_bytes(config, simulation.dataset, sizes)
    return total


def worker_memory_to_come(plan: Plan, simulation: Simulation) -> float:
    """Return about how many more bytes each further worker will take. It trains clients and does nothing else."""
    sizes = data_sizes(simulation, None)
    received_and_sum = 2 * FP32_BYTES * simulation.runner.layout.size
    working_memory = _simulation_working_memory(plan, simulation, sizes, has_baselines=False)
    return _LATE_IMPORTS + received_and_sum + _client_vectors(plan, simulation, sizes) + working_memory


def model_bytes(simulation: Simulation) -> int:
    """Return the bytes of all the model's parameters, frozen or not."""
    return sum(parameter.nbytes for parameter in simulation.runner.model.parameters())


def _server_vectors(config: Config, plan: Plan, simulation: Simulation, is_simulated: bool) -> int:
    """Return the most bytes of model-sized vectors that the server holds, in the rounds or for a baseline."""
    runner = simulation.runner
    count = 1 + server_state_vectors(plan)  # the sum of the updates, and the optimiser's state
    if plan.algorithm_info.has_control_variates:
        count += 2  # this round's sum of control variates, and the last one's
    if plan.secure and not plan.rank:
        count += 2  # the masked sum, and its decoded copy
    if plan.compresses_uploads:
        count += 1  # a decompressed update
    if plan.rank and is_simulated and not plan.secure:
        count += 1  # what the factors have missed
    total = count * FP32_BYTES * runner.layout.trained

    weights = FP32_BYTES * runner.layout.size
    if plan.keeps_log:
        total += 2 * weights  # copies of the best round and the last, from which their checkpoints are written
    elif runner.device.type == "cpu":
        total += weights  # the best checkpoint is mapped while it is loaded
    if config.baselines:
        # The starting weights; a baseline's weights, best weights, sum and two moments; and the one before's best.
        total = max(total + weights, 7 * weights)
    return total


def _client_vectors(plan: Plan, simulation: Simulation, sizes: DataSizes) -> int:
    """Return the bytes of the model-sized vectors that clients work in. Each thread has one set for its clients."""
    if not plan.rounds:
        return 0
    runner = simulation.runner
    layout = runner.layout
    info = plan.algorithm_info
    rows = _rows_per_round(plan, sizes)
    # The pull on a personal model corrects the gradient too, and a corrected gradient can move any weight.
    takes_plain_steps = runner.is_fast and not info.corrects_gradient and not info.is_personal

    touched = layout.trained
    if takes_plain_steps and plan.dp != "sample":
        touched = touched_weights(layout, rows * _mean_length(simulation))

    values = touched  # the gradient
    takes_one_step = takes_plain_steps and rows <= plan.batch_size
    if not info.sends_gradient and not takes_one_step:
        values += 3 * touched  # a working copy and two moments
    if plan.keeps_state:
        values += 2 * layout.trained  # to work on the state in
    if plan.secure:
        values += 2 * layout.trained  # the weighted update, and its masked copy or its error
    if plan.dp == "sample":
        values += 2 * layout.trained  # the sum of clipped gradients, and noise
    state_and_mapped_file = 2 * client_state_bytes(plan, layout)
    return _threads(plan, simulation, sizes) * (FP32_BYTES * values + state_and_mapped_file)


def _threads(plan: Plan, simulation: Simulation, sizes: DataSizes) -> int:
    """Return the most clients that train at once."""
    if simulation.runner.caches_frozen:
        return 1
    return min(simulation.runner.parallel_clients, plan.clients_a_round(len(sizes.client_rows)))


def _personal_models(config: Config, simulation: Simulation) -> int:
    """Return the bytes that making the personal models takes after the rounds."""
    if config.algorithm_info.is_personal:  # each client's state is loaded beside the global model
        return FP32_BYTES * simulation.runner.layout.size
    if config.personalize != "none":  # a second model, with the shared and best weights and what a client needs
        return model_bytes(simulation) + 4 * personal_bytes(config, simulation.runner)
    return 0


def _rows_per_round(plan: Plan, sizes: DataSizes) -> int:
    """Return how many rows the largest client trains on in a round."""
    return math.ceil(sizes.most_train_rows * plan.epochs)


def _mean_length(simulation: Simulation) -> float:
    return float(simulation.examples.tokens.sizes.mean())


def _mean_outputs(simulation: Simulation) -> float:
    return float(simulation.examples.tokens.outputs.mean())


def _simulation_working_memory(plan: Plan, simulation: Simulation, sizes: DataSizes, has_baselines: bool) -> float:
    """Return the most that a training pass, a scoring pass or solving the head takes."""
    batch_rows = _batch_rows(plan, simulation, sizes)
    largest_party = sizes.most_train_rows
    if has_baselines:
        batch_rows = max(batch_rows, _BASELINE_BATCH)
        largest_party = sizes.train_rows  # one baseline pools them all
    training = 0.0
    if plan.rounds:
        training = _pass_bytes(simulation, batch_rows, simulation.runner.gradient_checkpointing)
        training *= _threads(plan, simulation, sizes)
    head = _head_features(plan, simulation, sizes, largest_party) + _head_solver(simulation.runner.layout)
    scoring = _threads(plan, simulation, sizes) * _scoring_bytes(simulation, largest_party)
    return max(training, scoring + head)


def _server_working_memory(simulation: Simulation) -> float:
    """Return what a server of real sites takes to solve the head, and to score the rows of its own files."""
    total: float = _head_solver(simulation.runner.layout)
    if len(simulation.examples):
        total += _scoring_bytes(simulation, len(simulation.examples))
    return total


def _batch_rows(plan: Plan, simulation: Simulation, sizes: DataSizes) -> int:
    """Return the most rows that one gradient is computed over, or one pass that clients share."""
    rows = _rows_per_round(plan, sizes)
    if not plan.algorithm_info.sends_gradient:
        rows = min(plan.batch_size, rows)
    if not plan.shares_passes:
        return rows
    all_rows = math.ceil(sizes.train_rows * plan.epochs * plan.fraction)
    if not plan.release.shares_passes:
        return all_rows
    group_rows = mean_group_tokens(simulation.runner) / _mean_length(simulation)
    return max(rows, min(all_rows // _threads(plan, simulation, sizes), math.ceil(group_rows)))


def _pass_bytes(simulation: Simulation, rows: int, gradient_checkpointing: bool) -> float:
    """Return the bytes of the activations and logits of one micro-batch out of this many rows."""
    runner = simulation.runner
    length = _mean_length(simulation)
    tokens = min(runner.micro_batch_tokens, rows * length)
    activations = _FRAGMENTATION * tokens * memory.token_bytes(runner, length, gradient_checkpointing)
    outputs = tokens / length * _mean_outputs(simulation)
    return activations + runner.logits_chunk_bytes(outputs)


def _scoring_bytes(simulation: Simulation, rows: int) -> float:
    """Return the bytes of a scoring pass, which holds one layer's activations, as gradient checkpointing does."""
    return _pass_bytes(simulation, rows, gradient_checkpointing=True)


def _head_features(plan: Plan, simulation: Simulation, sizes: DataSizes, largest_party: int) -> float:
    """Return the bytes of the features that the closed-form head is solved from."""
    head = simulation.runner.layout.head
    if not head:
        return 0
    labels, features = head[0].shape
    sampled_outputs_per_row = min(plan.head_rows / sizes.train_rows, 1) * _mean_outputs(simulation)
    kept_by_all = FP32_BYTES * sizes.train_rows * sampled_outputs_per_row * features
    summed_by_one = FP64_BYTES * largest_party * sampled_outputs_per_row * (3 * features + labels)
    return kept_by_all + summed_by_one


def _head_solver(layout: ParamLayout) -> int:
    """Return the bytes of the matrices in which the closed-form head is solved."""
    if not layout.head:
        return 0
    labels, features = layout.head[0].shape
    return FP64_BYTES * 6 * features * (features + labels)


def _frozen_cache(config: Config, plan: Plan, simulation: Simulation) -> int:
    """Return the bytes of the frozen layers' outputs, if --cache-mb lets them be kept."""
    if not plan.rounds:
        return 0
    token_sets = frozen_cache_tokens(config, simulation.examples.tokens)
    return simulation.runner.frozen_cache_bytes(token_sets, config.cache_mb)


def _merged_model(config: Config, simulation: Simulation) -> int:
    """Return the bytes of the layers that are copied when adapters are merged into them."""
    if config.tune != "lora":
        return 0
    embeddings = simulation.runner.model.get_input_embeddings()
    return model_bytes(simulation) - int(embeddings.weight.nbytes)


def _diagnostics(plan: Plan, layout: ParamLayout, sizes: DataSizes) -> int:
    """Return the bytes of a round's samples of the updates, with the fp64 copies in which they are compared."""
    if not plan.keeps_sketches or not plan.rounds:
        return 0
    participants = plan.clients_a_round(len(sizes.client_rows))
    return (FP32_BYTES + 5 * FP64_BYTES) * participants * diagnostics.sample_size(layout, participants)
