"""A small file of each form of data, and tiny models that read words in pieces."""

import json
import random

import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

PEOPLE, PLACES = ["Ada", "Ada Lovelace", "Emmy Noether", "J.Bernoulli"], ["Oslo", "Rio de Janeiro", "St.Gallen"]
PLAIN = ["we", "met", "near", "and", "then", "wrote", "to", "about", "unquestionably", "it", ","]
FORMS = ["label", "labels", "spans", "target", "text", "completion", "chat"]
MODELS = dict(zip(FORMS, ["bert", "bert", "bert", "t5", "gpt2", "qwen3", "llama"], strict=True))
_WRITING = {"max_new_tokens": 6}
OPTIONS = {"target": _WRITING | {"max_target_length": 16}} | dict.fromkeys(["text", "completion", "chat"], _WRITING)
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_DECODER = tiny.SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
_GEMMA = {
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 2,
}
_MODERNBERT = {"local_attention": 4, "classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 2}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1}
_BART = {
    f"{side}coder_{key}": n
    for side in ("en", "de")
    for key, n in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 64)]
}
SHAPES = {
    "distilbert": {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 64},
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4},
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 4},
    "gemma": _DECODER,
    "gemma2": _DECODER | _GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0},
    "gemma3_text": _DECODER | _GEMMA,
    "phi": tiny.SHAPE,
    "phi3": tiny.SHAPE | {"num_key_value_heads": 2, "sliding_window": 4, "original_max_position_embeddings": 130},
    "modernbert": tiny.SHAPE | _MODERNBERT,
    "t5": _T5,
    "mt5": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": _BART | {"d_model": 32, "decoder_start_token_id": 2, "init_std": 0.1, "scale_embedding": True},
}


def tagged_sentences(count, seed=0):
    """Lists of (word, IOB2 tag)."""
    draw, sentences = random.Random(seed), []
    for _ in range(count):
        sentences.append([])
        for _ in range(draw.choice([2, 3, 5, 12])):
            kind, names = draw.choice([("PER", PEOPLE), ("LOC", PLACES), *[(None, PLAIN)] * 3])
            words = draw.choice(names).split()
            sentences[-1] += [(word, f"{'I' if at else 'B'}-{kind}" if kind else "O") for at, word in enumerate(words)]
    return sentences


def write_conll(path, sentences):
    path.write_text("\n".join("".join(f"{word}\t{tag}\n" for word, tag in each) for each in sentences))
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write(form, folder, count=90):
    if form == "spans":
        return write_conll(folder / "spans.conll", tagged_sentences(count))
    rows = [(" ".join(text.split()[:12]), label) for text, label in tiny.make_rows(count + 1)]
    made = []
    for at, (text, label) in enumerate(rows[:-1]):
        (other, second), answer = rows[at + 1], " ".join([label, *text.split()[: 2 + at % 3]])
        turns = [("user", text), ("assistant", answer), ("user", "and"), ("assistant", second)][: 2 + 2 * (at % 2)]
        made.append(
            {
                "label": {"text": text, "label": label},
                "labels": {"text": f"{text} {other}", "labels": sorted({label, second})},
                "target": {"source": text, "target": answer},
                "text": {"text": text},
                "completion": {"prompt": text, "completion": answer},
                "chat": {"messages": [{"role": role, "content": content} for role, content in turns]},
            }[form]
        )
    return write_jsonl(folder / f"{form}.jsonl", made)


def make_tokenizer(kind):
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<turn>", "<end>"]
    texts = [text for text, _ in tiny.make_rows(200)] + [*PEOPLE, *PLACES, *PLAIN[:-3], "user assistant"] * 9
    if kind in ("bert", "distilbert", "electra"):
        letters = [chr(code) for code in range(33, 127)]
        words = [*specials, *letters, *(f"##{each}" for each in letters), *tiny.TOPICS, "word", "Ada", *PLAIN[:-3]]
        words += ["Love", "##lace", "Emmy", "Noe", "##ther", "Oslo", "Rio", "de", "Jan", "##eiro", "Bern", "Gallen"]
        backend = Tokenizer(models.WordPiece({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        options = {"special_tokens": specials, "initial_alphabet": alphabet, "show_progress": False}
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=310, **options))
    frames = {"gpt2": None, "qwen2": None, "qwen3": None, "llama": "<s> $A", "gemma2": "<s> $A"}
    if frame := frames.get(kind, "$A </s>" if "t5" in kind else "<s> $A </s>"):
        backend.post_processor = processors.TemplateProcessing(frame, f"{frame} $B:1 </s>:1", [("<s>", 0), ("</s>", 2)])
    names = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "pad_token": None if kind == "gpt2" else "<pad>",
    }
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **names)
    tokenizer.chat_template = TEMPLATE if kind in ("llama", "qwen2") else None
    return tokenizer


def make_model(kind, folder):
    (tokenizer := make_tokenizer(kind)).save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    more = {} if "t5" in kind else {"max_position_embeddings": 130, "initializer_range": 0.1}
    settings = transformers.AutoConfig.for_model(kind, **ids, **more, **SHAPES.get(kind, tiny.SHAPE))
    is_generative = "Seq2SeqLM" if settings.is_encoder_decoder else "CausalLM"
    torch.manual_seed(1)
    is_encoder = kind in ("bert", "distilbert", "roberta", "electra", "modernbert")
    auto = "AutoModel" if is_encoder else f"AutoModelFor{is_generative}"
    getattr(transformers, auto).from_config(settings).save_pretrained(folder)
    return folder
