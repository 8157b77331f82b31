"""Forecast the memory that a run takes beyond what its process holds once the model and the rows are loaded.

The process keeps the memory that it frees (models/device.py), so the peak is the most that any phase holds in
model-sized vectors, plus the most that any phase works in. benchmarks/forecasts.py compares this with real runs.
"""

import math

from fedloom.algorithms.base import server_state_vectors
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.models import memory
from fedloom.models.fast.runner import FastModelRunner
from fedloom.server import diagnostics
from fedloom.simulation.simulation import Simulation
from fedloom.training.forecast.disk import personal_bytes, results_bytes

_LATE_IMPORTS = 40e6  # modules and kernels that are loaded on first use
_FRAGMENTATION = 1.2  # passes of unequal sizes leave gaps in the heap
_BASELINE_BATCH = 32  # rows
_JSON_IN_MEMORY = 6  # Python's objects and the text made of them, over the file's size


def memory_to_come(config: Config, plan: Plan, simulation: Simulation) -> float:
    """Return about how many more bytes the run's first process will take on its device."""
    runner = simulation.runner
    weights = 4 * runner.layout.size
    vectors = _server_vectors(plan, simulation)
    if runner.device.type == "cpu":
        vectors += weights  # the best checkpoint is mapped while it is loaded
    if config.baselines:
        # The starting weights; a baseline's weights, best weights, sum and two moments; and the one before's best.
        vectors = max(vectors + weights, 7 * weights)
    total: float = vectors + _client_vectors(plan, simulation) + _frozen_outputs(config, plan, simulation)
    total += max(_working_memory(config, plan, simulation), _merged_model(config, simulation))
    if config.personalize != "none":  # a second model, with the shared and best weights and what a client needs
        total += model_bytes(simulation) + 4 * personal_bytes(config, runner)
    if runner.device.type == "cpu":
        total += _LATE_IMPORTS + _diagnostics(plan, simulation) + _JSON_IN_MEMORY * results_bytes(config, simulation)
    return total


def worker_memory_to_come(config: Config, plan: Plan, simulation: Simulation) -> float:
    """Return the same for each further worker, which trains clients and does nothing else."""
    received_and_sum = 2 * 4 * simulation.runner.layout.size
    alone = config.model_copy(update={"baselines": False})
    return (
        _LATE_IMPORTS + received_and_sum + _client_vectors(plan, simulation) + _working_memory(alone, plan, simulation)
    )


def model_bytes(simulation: Simulation) -> int:
    """Return the bytes of all the model's parameters, frozen or not."""
    return sum(parameter.nbytes for parameter in simulation.runner.model.parameters())


def _server_vectors(plan: Plan, simulation: Simulation) -> int:
    """Return the bytes of the model-sized vectors that the server holds in a round."""
    count = 1 + server_state_vectors(plan)  # the sum of the updates, and the optimiser's state
    if plan.algorithm_info.has_control_variates:
        count += 2  # this round's sum of control variates, and the last one's
    if plan.secure:
        count += 2  # the masked sum, and its decoded copy
    if plan.compress != "none":
        count += 1  # an expanded update
    return count * 4 * simulation.runner.layout.trained


def _client_vectors(plan: Plan, simulation: Simulation) -> int:
    """Return the bytes of the model-sized vectors that clients work in. They take turns, so these are shared."""
    runner = simulation.runner
    layout = runner.layout
    is_fast = isinstance(runner, FastModelRunner)
    if not plan.rounds:
        return 0
    own = layout.trained
    if is_fast and layout.table and not plan.algorithm_info.corrects_gradient and plan.dp != "sample":
        # Of the embedding table, a client touches only its own tokens' rows.
        tokens = _rows_a_round(plan, simulation) * simulation.examples.tokens.sizes.mean()
        distinct = min(int(tokens**0.85), layout.table.shape[0])  # Heaps' law
        own = layout.table.start + distinct * layout.table.shape[1]
    values = own  # the gradient
    takes_one_step = (
        _rows_a_round(plan, simulation) <= plan.batch_size and not plan.algorithm_info.corrects_gradient and is_fast
    )
    if not plan.algorithm_info.sends_gradient and not takes_one_step:
        values += 3 * own  # a working copy and two moments
    whole_vectors = 0
    if plan.keeps_state:
        whole_vectors += 4  # the client's state, its file while that is mapped, and room to work in
    if plan.secure:
        whole_vectors += 2  # a masked update, and the one before it
    if plan.dp == "sample":
        whole_vectors += 2  # the sum of clipped gradients, and noise
    return 4 * (values + whole_vectors * layout.trained)


def _most_rows(simulation: Simulation) -> int:
    return max(len(held["train"]) for held in simulation.dataset.clients.values())


def _rows_a_round(plan: Plan, simulation: Simulation) -> int:
    """Return how many rows the largest client trains on in a round."""
    return math.ceil(_most_rows(simulation) * plan.epochs)


def _working_memory(config: Config, plan: Plan, simulation: Simulation) -> float:
    """Return the most that a training pass, a scoring pass or solving the head takes."""
    runner = simulation.runner
    all_rows = len(simulation.dataset.rows_of("train"))
    length = float(simulation.examples.tokens.sizes.mean())
    held_rows = all_rows if config.baselines else _most_rows(simulation)  # one baseline pools them all
    if plan.dp == "sample":
        batch = 1
    elif plan.needs_only_the_sum:
        batch = math.ceil(all_rows * plan.epochs * plan.fraction)
    elif plan.algorithm_info.sends_gradient:
        batch = _rows_a_round(plan, simulation)
    else:
        batch = min(plan.batch_size, _rows_a_round(plan, simulation))
    if config.baselines:
        batch = max(batch, _BASELINE_BATCH)

    def a_pass(rows: int, gradient_checkpointing: bool) -> float:
        tokens = min(runner.micro_batch_tokens, rows * length)
        total = _FRAGMENTATION * tokens * memory.token_bytes(runner, length, gradient_checkpointing)
        if isinstance(runner, FastModelRunner):  # logits, their softmax and its gradient
            outputs = tokens / length * float(simulation.examples.tokens.outputs.mean())
            total += 3 * 4 * min(runner.logits_chunk_size, outputs) * runner.trainable.last.out_features
        return total

    training = a_pass(batch, runner.gradient_checkpointing) if plan.rounds else 0
    scoring = a_pass(held_rows, gradient_checkpointing=True)  # which, like checkpointing, holds one layer's activations
    return max(training, scoring + _solved_head(plan, simulation, held_rows))


def _solved_head(plan: Plan, simulation: Simulation, held_rows: int) -> float:
    """Return the bytes that the closed-form head takes, when no party holds more than `held_rows`."""
    head = simulation.runner.layout.head
    if not head:
        return 0
    labels, features = head[0].shape
    all_rows = len(simulation.dataset.rows_of("train"))
    sampled = min(plan.head_rows / all_rows, 1) * float(simulation.examples.tokens.outputs.mean())
    kept_features = 4 * all_rows * sampled * features
    one_party = 8 * held_rows * sampled * (3 * features + labels)
    solving = 8 * 6 * features * (features + labels)
    return kept_features + one_party + solving


def _frozen_outputs(config: Config, plan: Plan, simulation: Simulation) -> int:
    """Return the bytes of the frozen layers' outputs, if --cache-mb lets them be kept."""
    runner = simulation.runner
    if not isinstance(runner, FastModelRunner) or not plan.rounds:
        return 0
    needed = runner.frozen_bytes(simulation.examples.tokens)
    if config.baselines:
        needed *= 2
    return needed if needed <= config.cache_mb * 1e6 else 0


def _merged_model(config: Config, simulation: Simulation) -> int:
    """Return the bytes of the layers that are copied when adapters are merged into them."""
    if config.tune != "lora":
        return 0
    return model_bytes(simulation) - int(simulation.runner.model.get_input_embeddings().weight.nbytes)


def _diagnostics(plan: Plan, simulation: Simulation) -> int:
    """Return the bytes of a round's samples of the updates, with the fp64 copies in which they are compared."""
    if plan.hides_clients or not plan.rounds:
        return 0
    trainers = plan.clients_a_round(len(simulation.dataset.clients))
    return (4 + 5 * 8) * trainers * diagnostics.sample_size(simulation.runner.layout, trainers)
