"""Give a fork the model of its parent, which the parent may have chosen for itself."""

from pathlib import Path

from fedloom.config import Config
from fedloom.runs.folder import RunFolder


def with_parent_model(config: Config) -> Config:
    """Return a fork's configuration with its parent's model, pooling and prefix, where it names none of its own."""
    may_classify = config.task in (None, "classify")
    leaves_usage_open = may_classify and (config.pooling == "auto" or config.prefix is None)
    if not config.fork or not config.release.chooses_model or (config.model and not leaves_usage_open):
        return config
    parent = RunFolder(Path(config.fork).expanduser())
    if not parent.config_path.exists():  # the fork's own checks say what is wrong
        return config
    parent_config = parent.config()
    if config.model and Path(config.model).expanduser().absolute() != Path(parent_config.model).absolute():
        return config

    inherited: dict[str, object] = {"model": parent_config.model}
    if may_classify and parent_config.task == "classify":
        if config.prefix is None:
            inherited["prefix"] = parent_config.prefix
        if config.pooling == "auto":
            inherited["pooling"] = _pooling_of(parent_config)
    return config.model_copy(update=inherited)


def with_parent_embeddings(config: Config) -> Config:
    """Return a simulated fork's configuration with trained embeddings if its parent's were, unless it says not."""
    if not config.fork or config.embeddings or config.tune != "full":
        return config
    parent = RunFolder(Path(config.fork).expanduser())
    if not parent.config_path.exists():
        return config
    parent_config = parent.config()
    if parent_config.tune != "full" or parent_config.embeddings == "frozen":
        return config
    return config.model_copy(update={"embeddings": "trained"})


def _pooling_of(config: Config) -> str:
    """Return a stored classifier's pooling. One from fedloom 0.1 does not name it, and has its stock head's."""
    if config.pooling != "auto":
        return config.pooling
    # These import torch, which reading a configuration otherwise does not wait for.
    from fedloom.models.heads import Head
    from fedloom.models.load import load_model_config
    from fedloom.models.pooling import stock_pooling

    return stock_pooling(load_model_config(config.model, Head("sequence"), config.revision))
