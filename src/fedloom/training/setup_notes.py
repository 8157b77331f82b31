"""What a run says of itself before it starts."""

from fedloom.config import SPLITS, Config
from fedloom.config.plan import Plan
from fedloom.errors import counted, quoted_list
from fedloom.models.fast.runner import FastModelRunner
from fedloom.server.federation import Federation
from fedloom.server.roles import EXCLUDED, TOO_SMALL, UNSEEN, Roster
from fedloom.simulation.simulation import Simulation

_TASKS = {
    "label": "classify into {} labels",
    "labels": "classify with any number of {} labels",
    "spans": "tag spans of {} types",
    "words": "tag each word with one of {} tags",
    "target": "seq2seq, writing a target for each text",
    "text": "lm, modelling whole texts",
    "completion": "lm, modelling what follows each prompt",
    "chat": "lm, modelling the assistant's turns",
}


def describe_setup(
    config: Config, simulation: Simulation, federation: Federation, roster: Roster, plan: Plan, reason: str
) -> list[str]:
    dataset, runner = simulation.dataset, simulation.runner
    train_rows, val_rows, test_rows = (
        sum(each.rows[split] for each in federation.evaluators[split].described.values()) for split in SPLITS
    )
    clients = counted(len(federation.clients.described), "client")
    said = [
        f"Task: {_TASKS[dataset.form].format(len(dataset.label_names))}, across {clients}, "
        f"with {train_rows:,} rows to train, {val_rows:,} to validate and {test_rows:,} to test.",
        f"Model: {config.model}, on {runner.device} in {runner.machine.precision}.",
    ]
    if not isinstance(runner, FastModelRunner):
        why = "as asked" if config.reference else f"since the fast path does not know {runner.model.config.model_type}"
        said.append(f"Taking the reference path, {why}.")
    if config.tune == "lora":
        said.append(f"LoRA of rank {config.lora_rank}: {runner.layout.size:,} weights are trained and sent.")
    if runner.gradient_checkpointing and config.checkpointing == "auto":
        said.append("To fit in memory, activations are computed again in the backward pass.")
    said += simulation.notes
    apart = {EXCLUDED: "Excluded", UNSEEN: "Held out whole, to be scored at the end"}
    if config.min_rows > 1:
        apart[TOO_SMALL] = f"Scored but not trained, with under {config.min_rows:,} training rows"
    said += [f"{title}: {quoted_list(names)}." for role, title in apart.items() if (names := roster.having(role))]
    if config.is_robust and not runner.trainable.is_generative:
        said.append(f"The head is trained and not solved, since --aggregate {config.aggregate} cannot guard its sums.")
    if config.has_personal_models and not federation.clients.holding("test"):
        said.append("No client holds test rows of its own, so the personal models will have no scores.")
    name = plan.algorithm_info.title
    if not plan.rounds:
        return [*said, f"There are no rounds of training, {reason}."]
    if plan.algorithm_info.sends_gradient and plan.batch_size != Config.model_fields["batch_size"].default:
        said.append("--batch-size is for FedAvg's local steps. Under FedSGD, --epochs sets the rows in a step.")
    passes = "one pass" if plan.epochs == 1 else f"{plan.epochs:.3g} passes"
    return [
        *said,
        f"Algorithm: {name}, {reason}.",
        f"Plan: {counted(plan.rounds, 'round')} of {passes} over a client's rows, at a learning rate of {plan.lr:g}.",
    ]
