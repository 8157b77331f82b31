"""Diagnostics that are computed when asked for. The slope and MAUVE need the clients' rows, and so a simulation."""

from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.analysis.client_stats import UPDATE_FIGURES
from fedloom.analysis.convergence import converged, reached
from fedloom.analysis.slope import slope_of
from fedloom.analysis.summary import best_round
from fedloom.analysis.updates import read_updates
from fedloom.config import AnalysisOptions, Config
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError
from fedloom.reporting.progress import Progress
from fedloom.runs.files import wrap_io_errors, write_json
from fedloom.runs.folder import RunFolder

# torch takes seconds to import, and only the slope and MAUVE need it.


def analyze(folder: RunFolder, options: AnalysisOptions, moved: dict[str, Any], quiet: bool) -> dict[str, Any]:
    """`moved` says where the run's data, val and test are now."""
    config, rounds, progress = folder.config(), folder.rounds(), Progress(quiet)
    assert config.best_by
    found: dict[str, Any] = {"run": str(folder.path), "converged": converged(rounds, config.best_by)}
    if options.reach is not None:
        score = "perplexity" if config.task in ("seq2seq", "lm") else config.best_by
        if score not in ("loss", "perplexity") and options.reach > 1:
            raise FedloomError(f"--reach takes the validation {score} as a fraction of 1, such as 0.85.")
        found["reached"] = reached(rounds, score, options.reach)
    check_possible(config, options)
    is_hidden = config.secure or config.dp != "none" or config.skip_diagnostics
    found["updates"] = None if is_hidden else _updates(folder, rounds, options)
    if options.slope or options.mauve:
        from fedloom.simulation.simulation import rows_in_use
        from fedloom.training.reload import reload_dataset_for_analysis

        settings, dataset = reload_dataset_for_analysis(folder, **moved)
        test = rows_in_use(dataset, {each["name"]: each["role"] for each in folder.manifest()["clients"]}).rows_of(
            "test"
        )
        costly = {"slope": _slope(folder, settings, dataset, test, options, progress)} if options.slope else {}
        costly |= {"mauve": _mauve(settings, dataset, test, options, progress)} if options.mauve else {}
        found |= costly
        try:
            with wrap_io_errors(folder.analysis_path):
                write_json(folder.analysis_path, folder.analysis() | costly)
        except FedloomError as error:  # a run that may not be written can still be analysed
            progress.say(f"The results are not kept. {error}")
    return found


def check_possible(config: Config, options: AnalysisOptions) -> None:
    if (config.secure or config.dp != "none") and (options.pairs or options.slope or options.round):
        raise FedloomError("Under --secure and --dp nothing is kept of a single client's update. Train without them.")
    if config.skip_diagnostics and (options.pairs or options.round):
        raise FedloomError("Under --skip-diagnostics nothing is kept of a single client's update. Train without it.")
    if options.mauve and config.dp != "none":
        raise FedloomError("MAUVE reads the clients' rows, which the run's ε does not cover. Train without --dp.")
    if options.slope and config.dedup != "none":
        raise FedloomError("The slope cannot replay a round under --dedup. Train without it.")


def _updates(folder: RunFolder, rounds: list[dict[str, Any]], options: AnalysisOptions) -> dict[str, Any] | None:
    trained = {each["round"]: each["clients"] for each in rounds if each["train_loss"] is not None}
    if options.round not in (None, *trained) or (options.pairs and not trained):
        having = f"Its updates are from rounds {min(trained)} to {max(trained)}" if trained else "It has none at all"
        raise FedloomError(
            f"{folder.path} has no update{f' in round {options.round}' * bool(options.round)}. {having}."
        )
    if not trained:
        return None
    best = best_round(folder.manifest(), rounds)
    round = options.round or (best if best and best in trained else max(trained))
    kept = read_updates(folder, round)
    clients = [
        {"name": name, **{key: trained[round][name][key] for key in UPDATE_FIGURES}}
        | {"layer_norms": dict(zip(kept.layers, norms.tolist(), strict=True))}
        for name, norms in zip(kept.clients, kept.layer_norms, strict=True)
    ]
    return {"round": round, "clients": clients} | ({"pairs": kept.cosines().tolist()} if options.pairs else {})


def _slope(
    folder: RunFolder,
    config: Config,
    dataset: FederatedDataset,
    test_rows: np.ndarray,
    options: AnalysisOptions,
    progress: Progress,
) -> dict[str, Any]:
    """Agarwal et al. 2023, equations 2 and 3: a client's rise in test loss, against its loss on its own rows."""
    from fedloom.training.replay import Replay

    rounds = folder.rounds()
    if not (best := best_round(folder.manifest(), rounds)):
        raise FedloomError("The slope replays the best round, and that is round 0, in which no client trained.")
    if not len(test_rows):
        raise FedloomError("The slope is measured on test rows, and this run has none. Train again with --test.")
    replay = Replay(folder, config, dataset, best)
    runner, task, examples = replay.simulation.runner, replay.simulation.task, replay.simulation.examples

    def loss(weights: Any, rows: np.ndarray) -> float:
        runner.bind(weights)
        return float(task.scores(task.metric_counts(runner, examples.of_rows(rows), full=False))["loss"])

    before = loss(replay.start, test_rows)
    points: list[dict[str, Any]] = []
    trained = [name for name, own in rounds[best]["clients"].items() if "count" in own] or replay.took_part()
    for name in seeds.sample(trained, options.most_clients, config.seed, "slope"):
        progress.say(f"Replaying round {best} at {name}.")
        weights, rows = replay.weights_of(name), replay.simulation.dataset.clients[name]["train"]
        own = {"own_loss": loss(weights, rows), "test_loss_change": loss(weights, test_rows) - before}
        points.append({"name": name} | own)
    points = [each for each in points if np.isfinite([each["own_loss"], each["test_loss_change"]]).all()]
    x, y = ([each[key] for each in points] for key in ("own_loss", "test_loss_change"))
    return {"slope": slope_of(x, y), "round": best, "replayed": replay.is_exact, "clients": points}


def _vectors(
    config: Config, dataset: FederatedDataset, options: AnalysisOptions, progress: Progress, name: str, rows: np.ndarray
) -> np.ndarray:
    from fedloom.models.embedding import embed

    chosen = seeds.generator(config.seed, "mauve", name).permutation(rows)[: options.mauve_rows]
    progress.say(f"Embedding {len(chosen):,} texts of {name} with {options.mauve_model}.")
    return embed(options.mauve_model, [dataset.corpus.texts[row] for row in chosen], config.device, "--mauve-model")


def minor_mauve(
    folder: RunFolder, options: AnalysisOptions, moved: dict[str, Any], progress: Progress
) -> dict[str, float | None]:
    """Between the training rows that --min-rows kept, those that it dropped, and the test rows."""
    from fedloom.analysis.mauve import mauve
    from fedloom.training.reload import reload_dataset_for_analysis

    config, dataset = reload_dataset_for_analysis(folder, **moved)
    rows = {"kept": np.empty(0, np.int64), "dropped": np.empty(0, np.int64), "test": dataset.rows_of("test")}
    for client in folder.manifest()["clients"]:
        if group := {"trains": "kept", "too_small": "dropped"}.get(client["role"]):
            rows[group] = np.concatenate([rows[group], dataset.clients[client["name"]]["train"]])
    vectors = partial(_vectors, config, dataset, options, progress)
    sets = {group: vectors(f"the {group} rows", own) for group, own in rows.items() if len(own) > 1}
    return {
        f"{first}_{second}": mauve(sets[first], sets[second], config.seed) if {first, second} <= sets.keys() else None
        for first, second in combinations(rows, 2)
    }


def _mauve(
    config: Config, dataset: FederatedDataset, test_rows: np.ndarray, options: AnalysisOptions, progress: Progress
) -> dict[str, Any]:
    from fedloom.analysis.mauve import mauve

    vectors = partial(_vectors, config, dataset, options, progress)
    holders = [name for name, own in dataset.clients.items() if len(own["train"]) > 1]
    names = seeds.sample(holders, options.most_clients, config.seed, "mauve")
    sets = [vectors(name, dataset.clients[name]["train"]) for name in names]
    test = vectors("the test rows", test_rows) if len(test_rows) > 1 else None
    pairs = np.ones((len(names), len(names)))
    for first, second in combinations(range(len(names)), 2):
        pairs[first, second] = pairs[second, first] = mauve(sets[first], sets[second], config.seed)
    clients = [
        {"name": name, "rows": len(own), "test": None if test is None else mauve(own, test, config.seed)}
        for name, own in zip(names, sets, strict=True)
    ]
    return {"model": options.mauve_model, "clients": clients, "pairs": pairs.tolist()}
