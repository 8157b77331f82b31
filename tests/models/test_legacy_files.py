"""Early models have only a vocab.txt for a tokenizer, and some have no model_type."""

import json

import pytest
import tiny
import transformers

import fedloom
from fedloom import FedloomError
from fedloom.models.embedding import embed
from fedloom.models.load import fetch, load_tokenizer

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
UNCASED = [*SPECIALS, *(word for topic in tiny.TOPICS.values() for word in topic), *tiny.FILLER, "has", "als", "ann"]
CASED = [*UNCASED, "Ann", "ALS", "Café"]


def early_bert(folder, words, drop=()):
    settings = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=66, **tiny.SHAPE)
    transformers.BertModel(settings).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: stored[key] for key in stored if key not in drop}))
    return folder


def pieces(folder, text="Ann has ALS"):
    tokenizer, _ = load_tokenizer(str(folder), None)
    return tokenizer.tokenize(text)


def test_a_cased_vocabulary_keeps_case_and_accents(tmp_path):
    assert pieces(early_bert(tmp_path, CASED), "Ann has ALS Café") == ["Ann", "has", "ALS", "Café"]


@pytest.mark.parametrize("added", [[], ["COVID"]])
def test_an_uncased_vocabulary_is_lower_cased(tmp_path, added):
    assert pieces(early_bert(tmp_path, UNCASED + added)) == ["ann", "has", "als"]


@pytest.mark.parametrize(("settings", "first"), [({"do_lower_case": True}, "ann"), ({"model_max_length": 64}, "Ann")])
def test_a_tokenizers_own_setting_of_case_is_followed(tmp_path, settings, first):
    (early_bert(tmp_path, CASED) / "tokenizer_config.json").write_text(json.dumps(settings))
    assert pieces(tmp_path)[0] == first


@pytest.mark.parametrize(("options", "first"), [({}, "Ann"), ({"defaults": "0.1"}, "ann")])
def test_a_run_and_its_export_read_case_as_the_runs_release_did(train, tmp_path, options, first):
    run = train(model=early_bert(tmp_path / "early", CASED), limit=40, clients=2, **options)
    assert transformers.AutoTokenizer.from_pretrained(run.path / "model").tokenize("Ann") == [first]
    upper, lower = (each["scores"] for each in fedloom.Run(run.path).predict(["Ann", "ann"]))
    assert (upper == pytest.approx(lower, abs=1e-6)) == (first == "ann")


def test_a_bert_with_no_model_type_trains_embeds_and_is_exported_with_one(train, tmp_path):
    model = early_bert(tmp_path / "early", UNCASED, drop=("model_type", "architectures"))
    run = train(model=model, limit=40, clients=2)
    assert transformers.AutoConfig.from_pretrained(run.path / "model").model_type == "bert"
    assert embed(str(model), ["fruit1"], "cpu", "--embedder").shape == (1, 32)


@pytest.mark.parametrize(
    ("class_name", "model_type"),
    [("RobertaForMaskedLM", "roberta"), ("XLMRobertaModel", "xlm-roberta"), ("GPT2LMHeadModel", "gpt2")],
)
def test_the_model_type_follows_from_the_models_class(tmp_path, class_name, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [class_name], "vocab_size": 7}))
    model_config = fetch(transformers.AutoConfig, str(tmp_path))
    assert (model_config.model_type, model_config.vocab_size) == (model_type, 7)


def test_a_config_that_shows_no_architecture_is_refused_with_the_key_to_add(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    with pytest.raises(FedloomError, match=r"has no model_type.*Add that key"):
        load_tokenizer(str(tmp_path), None)
