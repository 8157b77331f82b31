"""Models whose tokenizers come without a tokenizer.json, and so need packages that transformers does not install."""

import base64
import io
import json
import tomllib
import warnings
from pathlib import Path

import pytest
import samples
import sentencepiece
import tiny
import transformers

from fedloom.models.load import load_tokenizer

TEXT = "fruit1 word22 sport3"


def train_pieces(**options):
    model = io.BytesIO()
    texts = (text for text, _ in tiny.make_rows(200))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=model, vocab_size=40, minloglevel=2, num_threads=1, **options
    )
    return model.getvalue(), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_the_packages_are_declared():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {requirement.partition(">")[0] for requirement in project["dependencies"]}
    assert {"sentencepiece", "protobuf", "sacremoses", "tiktoken"} <= declared


def test_deberta_v3_with_a_sentencepiece_model_alone(train, tmp_path):
    folder = tmp_path / "deberta"
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    proto, pieces = train_pieces(**ids, **names)
    settings = transformers.DebertaV2Config(vocab_size=48, pooler_hidden_size=32, **tiny.SHAPE)
    transformers.AutoModel.from_config(settings).save_pretrained(folder)
    (folder / "spm.model").write_bytes(proto)
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False, "vocab_type": "spm"}))

    assert load_tokenizer(str(folder), None)[0](TEXT)["input_ids"] == [1, *pieces.encode(TEXT), 2]
    run = train(model=folder, rounds=1, limit=60)
    (stock,) = transformers.pipeline("text-classification", str(run.path / "model"), device="cpu")(TEXT)
    assert run.predict(TEXT)[0]["scores"][stock["label"]] == pytest.approx(stock["score"], abs=1e-4)


def test_marian_with_two_sentencepiece_models(train, job, tmp_path):
    folder = tmp_path / "marian"
    proto, pieces = train_pieces(eos_id=0, unk_id=1, bos_id=-1)
    vocabulary = {pieces.id_to_piece(number): number for number in range(40)} | {"<pad>": 40}
    ids = {"pad_token_id": 40, "decoder_start_token_id": 40, "eos_token_id": 0}
    settings = transformers.MarianConfig(vocab_size=41, **samples.SHAPES["bart"] | ids)
    transformers.AutoModelForSeq2SeqLM.from_config(settings).save_pretrained(folder)
    (folder / "source.spm").write_bytes(proto)
    (folder / "target.spm").write_bytes(proto)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer_config.json").write_text(json.dumps({"source_lang": "en", "target_lang": "de"}))

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # it warns if sacremoses is missing
        tokenizer, _ = load_tokenizer(str(folder), None)
    assert tokenizer(TEXT)["input_ids"] == [*pieces.encode(TEXT), 0]
    run = train(**job("target") | {"model": folder}, rounds=1, clients=2)
    assert load_tokenizer(str(run.export(tmp_path / "export")), None)[0](TEXT) == tokenizer(TEXT)


def test_a_tiktoken_file_alone(tmp_path):
    transformers.LlamaConfig(**tiny.SHAPE).save_pretrained(tmp_path)
    tokens = [bytes([byte]) for byte in range(256)] + [b"fr", b"ui", b"frui"]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (tmp_path / "tokenizer.model").write_text("".join(lines))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert load_tokenizer(str(tmp_path), None)[0]("fruit")["input_ids"] == [258, ord("t")]
