import errno
import json
import re
import shutil

import huggingface_hub
import mock_hub
import pytest
import samples
import tiny
import torch
from mock_hub import NAME
from safetensors.torch import load_file, save_file

import fedloom
from fedloom import FedloomError
from fedloom.models.embedding import embed
from fedloom.models.heads import Head
from fedloom.models.load import load_model, load_tokenizer
from fedloom.runs.folder import RunFolder

HEAD = Head("sequence", ("a", "b"))
LORA = {"tune": "lora", "clients": 2, "limit": 60}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub.serving(tmp_path / "huggingface", monkeypatch) as hub:
        yield hub


@pytest.fixture
def other_model(tiny_model, tmp_path):
    """The tiny model with other weights."""
    folder = shutil.copytree(tiny_model(), tmp_path / "other")
    weights = load_file(folder / "model.safetensors")
    save_file({name: tensor * 1.1 for name, tensor in weights.items()}, folder / "model.safetensors")
    return folder


def load(name=NAME, head=HEAD, **options):
    tokenizer, _ = load_tokenizer(name, None, **options)
    return tokenizer, load_model(name, head, **options)


def same_weights(model, folder, head=HEAD):
    expected = load_model(str(folder), head).state_dict()
    return all(torch.equal(tensor, expected[name]) for name, tensor in model.state_dict().items())


def move_main(hub, folder):
    """Publish new weights, and bring the cache's `main` up to date as the docs say."""
    commit = hub.publish(folder)
    huggingface_hub.hf_hub_download(NAME, "config.json")
    return commit


def revision_of(run):
    return RunFolder(run.path).config().revision


@pytest.mark.parametrize("fault", [None, 403, 429, 503, "drop", "gated", "closed"])
def test_a_cached_model_loads_with_no_request(hub, tiny_model, fault):
    hub.publish(tiny_model())
    load()
    hub.requests.clear()
    hub.fault = fault
    if fault == "closed":
        hub.stop()
    assert same_weights(load()[1], tiny_model())
    assert hub.requests == []


def test_a_model_from_a_mirror_loads_again_with_no_request(hub, piece_model):
    hub.is_mirror = True
    hub.publish(piece_model("gpt2"))
    load(head=Head("causal"))
    hub.requests.clear()
    assert same_weights(load(head=Head("causal"))[1], piece_model("gpt2"), Head("causal"))
    assert hub.requests == []


def test_no_command_asks_the_hub_about_a_cached_model(hub, job, train, interrupted, tmp_path, topics):
    options = job("chat") | LORA
    hub.publish(options["model"])
    load(head=Head("causal"))
    hub.requests.clear()
    options["model"] = NAME
    run = interrupted(**options)
    run.predict("fruit1")
    run.export(tmp_path / "early", adapter=True)
    fedloom.resume(run, quiet=True).export(tmp_path / "adapter", adapter=True)
    train(out="fork", fork=run, rounds=0, **options)
    fedloom.inspect(options["data"], model=NAME)
    embed(NAME, ["fruit1"], "cpu", "--embedder")
    assert hub.requests == []


def test_a_model_from_hf_download_loads_with_no_request(hub, piece_model):
    hub.publish(piece_model("llama"))
    huggingface_hub.snapshot_download(NAME)
    hub.requests.clear()
    assert load(head=Head("causal"))[0].chat_template == samples.TEMPLATE
    assert hub.requests == []


def test_pytorch_weights_are_not_sent_for_conversion(hub, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tiny_model() / "model.safetensors"), folder / "pytorch_model.bin")
    hub.publish(folder)
    load()
    assert not any("discussions" in path or "commits" in path for path in hub.requests)
    hub.requests.clear()
    assert same_weights(load()[1], tiny_model())
    assert hub.requests == []


@pytest.mark.parametrize("has_listing", [False, True])
@pytest.mark.parametrize(
    "missing",
    ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"],
)
def test_a_partly_cached_model_downloads_the_rest(hub, piece_model, missing, has_listing):
    commit = hub.publish(piece_model("llama"))
    if has_listing:
        huggingface_hub.snapshot_download(NAME)
    else:
        load(head=Head("causal"))
    (hub.snapshot(commit) / missing).unlink()
    tokenizer, model = load(head=Head("causal"))
    assert (hub.snapshot(commit) / missing).exists()
    assert tokenizer.chat_template == samples.TEMPLATE
    assert same_weights(model, piece_model("llama"), Head("causal"))


def test_a_file_that_is_known_to_be_missing_is_not_done_without(hub, piece_model):
    hub.publish(piece_model("llama"))
    huggingface_hub.snapshot_download(NAME, ignore_patterns="*.jinja")
    hub.stop()
    with pytest.raises(FedloomError, match="the cache has no whole copy"):
        load_tokenizer(NAME, None)


def test_a_cache_that_may_be_whole_is_used_after_one_request(hub, tiny_model, caplog):
    hub.publish(tiny_model())
    for file in tiny_model().iterdir():
        huggingface_hub.hf_hub_download(NAME, file.name)
    hub.requests.clear()
    hub.fault = 429
    assert same_weights(load()[1], tiny_model())
    assert len(hub.requests) == 1
    assert "without special_tokens_map.json, added_tokens.json, chat_template.jinja" in caplog.text


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("fault", [403, 429, "drop", "closed", "gated", "offline"])
def test_a_model_that_cannot_be_fetched_names_the_cause(hub, tiny_model, monkeypatch, fault, has_config):
    hub.publish(tiny_model())
    if has_config:
        load_tokenizer(NAME, None)
    said = r"the connection to http://127\.0\.0\.1:\d+ fails or is refused"
    if fault == "closed":
        hub.stop()
    elif fault == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        said = "HF_HUB_OFFLINE forbids a download"
    else:
        hub.fault = fault
    if fault == "gated":
        said = "Accept its licence at https://huggingface.co/lab/tiny.*`hf auth login`.*HF_TOKEN"
    with pytest.raises(FedloomError, match=said):
        load()


def test_a_full_disk_is_told_by_its_error_number(hub, tiny_model, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "Auf dem Gerät ist kein Speicherplatz mehr verfügbar")

    hub.publish(tiny_model())
    load_tokenizer(NAME, None)
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)
    with pytest.raises(FedloomError, match=r"the disk is full.*HF_HOME"):
        load()


def test_the_remedy_for_a_damaged_cache_works(hub, tiny_model):
    commit = hub.publish(tiny_model())
    load()
    (hub.snapshot(commit) / "model.safetensors").write_bytes(b"cut")
    hub.requests.clear()
    with pytest.raises(FedloomError, match=f"`hf download {NAME} --revision main --force-download`"):
        load()
    assert hub.requests == []
    huggingface_hub.snapshot_download(NAME, revision="main", force_download=True)
    assert same_weights(load()[1], tiny_model())


def test_a_revision_is_named_by_tag_or_commit(hub, tiny_model, other_model, train):
    first = hub.publish(tiny_model(), "v1.0")
    hub.publish(other_model)
    assert same_weights(load(revision=first)[1], tiny_model())
    assert same_weights(load()[1], other_model)
    run = train(model=NAME, revision="v1.0", rounds=0)
    assert revision_of(run) == first
    assert tiny.model_bytes(run) == tiny.model_bytes(train(out="folder", rounds=0))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"model": NAME, "revision": "v9"}, "has no revision 'v9'"),
        ({"model": NAME, "revision": "../../main"}, "give a branch, a tag or a commit hash"),
        ({"revision": "main"}, "is a folder. Leave it out"),
        ({"model": "no/such/folder"}, "there is no such folder"),
    ],
)
def test_a_wrong_name_or_revision_is_refused(hub, tiny_model, train, options, said):
    hub.publish(tiny_model())
    with pytest.raises(FedloomError, match=said):
        train(**options)


def test_a_message_names_the_option_that_gave_the_model(hub):
    with pytest.raises(FedloomError, match="Check the name that --embedder gives"):
        embed("lab/other", ["fruit1"], "cpu", "--embedder")


def test_a_run_stays_with_its_commit_when_main_moves(hub, tiny_model, other_model, train, interrupted, tmp_path):
    first = hub.publish(tiny_model())
    run = interrupted(model=NAME, **LORA)
    predicted = run.predict("fruit1 word2")
    second = move_main(hub, other_model)
    shutil.rmtree(hub.snapshot(first))  # as on another machine
    assert run.predict("fruit1 word2") == predicted
    adapter = run.export(tmp_path / "adapter", adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == first
    assert tiny.model_bytes(fedloom.resume(run, quiet=True)) == tiny.model_bytes(train(out="whole", rounds=3, **LORA))
    assert revision_of(run) == first
    assert revision_of(train(out="fork", model=NAME, fork=run, rounds=0, **LORA)) == first
    assert revision_of(train(out="new", model=NAME, rounds=0, **LORA)) == second


@pytest.mark.end_to_end
def test_workers_load_the_commit_of_the_run(hub, tiny_model, other_model, train, interrupted):
    hub.publish(tiny_model())
    run = interrupted(model=NAME, **LORA)
    move_main(hub, other_model)
    hub.requests.clear()
    assert fedloom.resume(run, workers=2, quiet=True).summary()["status"] == "finished"
    assert hub.requests == []


def test_a_configuration_keeps_its_revision_only_with_its_model(hub, tiny_model, other_model, train, tmp_path):
    first = hub.publish(tiny_model())
    config = train(model=NAME, rounds=0).path / "config.toml"
    move_main(hub, other_model)
    assert revision_of(fedloom.train(config=config, out=tmp_path / "again", quiet=True)) == first
    config.write_text(config.read_text().replace(NAME, "lab/earlier").replace(first, "0" * 40))
    other = fedloom.train(config=config, model=NAME, out=tmp_path / "changed", quiet=True)
    assert revision_of(other) == hub.refs["main"]


def test_a_run_that_recorded_no_revision_resumes_by_the_remedy(hub, tiny_model, other_model, train, interrupted):
    first = hub.publish(tiny_model())
    run = interrupted(model=NAME, **LORA)
    config = run.path / "config.toml"
    config.write_text(re.sub(r"(revision|new_head) = .*\n", "", config.read_text()))
    assert run.predict("fruit1")
    move_main(hub, other_model)
    with pytest.raises(FedloomError, match=rf'has changed since the run began.*revision = "COMMIT".*{first}'):
        fedloom.resume(run, quiet=True)
    config.write_text(f'revision = "{first}"\n' + config.read_text())
    assert tiny.model_bytes(fedloom.resume(run, quiet=True)) == tiny.model_bytes(train(out="whole", rounds=3, **LORA))


def test_a_run_on_a_changed_folder_resumes_by_the_remedy(tiny_model, other_model, interrupted, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    run = interrupted(model=folder, **LORA)
    shutil.copytree(other_model, folder, dirs_exist_ok=True)
    with pytest.raises(FedloomError, match=r"set `model` in the run's config\.toml"):
        fedloom.resume(run, quiet=True)
    config = run.path / "config.toml"
    config.write_text(config.read_text().replace(str(folder), str(tiny_model())))
    assert fedloom.resume(run, quiet=True).summary()["status"] == "finished"
