"""Write the models and the invented rows that the frozen samples are trained on."""

import csv
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TOPICS = {
    "fruit": ["pear", "plum", "fig"],
    "sport": ["golf", "judo", "polo"],
    "tool": ["saw", "axe", "drill"],
}
NAMES = {"PER": ["Ana", "Bo"], "LOC": ["Upton", "Elm Bay"]}
FILLER = ["a", "the", "old", "new", "near", "and", "with", "we", "met"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "user", "assistant"]

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_SHAPE = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,
}
# The head's dropout is PyTorch's, whose masks differ between kinds of CPU. fedloom draws all other masks itself.
_BERT_SHAPE = _SHAPE | {"classifier_dropout": 0.0}
_T5_SHAPE = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
_GPT2_SHAPE = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 8, "n_positions": 32, "initializer_range": 0.3}
# For each model type: its class, its shape, and the special tokens around a text.
MODELS = {
    "bert": (transformers.AutoModel, _BERT_SHAPE, "<s> $A </s>"),
    "t5": (transformers.AutoModelForSeq2SeqLM, _T5_SHAPE, "$A </s>"),
    "gpt2": (transformers.AutoModelForCausalLM, _GPT2_SHAPE, "$A"),
    "llama": (transformers.AutoModelForCausalLM, _SHAPE, "<s> $A"),
}


def write_models(folder):
    """Write one model of each type in MODELS, with a word-level tokenizer."""
    words = [*SPECIAL, *FILLER, *TOPICS]
    for phrases in [*TOPICS.values(), *NAMES.values()]:
        words.extend(" ".join(phrases).split())
    vocabulary = {word: number for number, word in enumerate(words)}

    for model_type, (model_class, shape, frame) in MODELS.items():
        backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", 0), ("</s>", 2)])
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
        )
        if model_type == "llama":
            tokenizer.chat_template = CHAT_TEMPLATE
        tokenizer.save_pretrained(folder / model_type)

        config = transformers.AutoConfig.for_model(
            model_type, vocab_size=len(words), bos_token_id=0, pad_token_id=1, eos_token_id=2, **shape
        )
        torch.manual_seed(0)
        model_class.from_config(config).save_pretrained(folder / model_type)


def write_data(folder):
    """Write a file for each form of rows, and a file for each of the sites a, b and c."""
    folder.mkdir()
    draw = random.Random(0)
    rows = [_labelled_text(draw) for _ in range(120)]
    _write_csv(folder / "topics.csv", rows[:90])
    # The files overlap, so that there are duplicates to count.
    _write_csv(folder / "a.csv", rows[:45])
    _write_csv(folder / "b.csv", rows[40:85])
    _write_csv(folder / "c.csv", rows[75:])

    multilabel = []
    targets = []
    chats = []
    for (text, label), (other_text, other_label) in zip(rows[:60], rows[60:], strict=True):
        multilabel.append({"text": f"{text} {other_text}", "labels": sorted({label, other_label})})
        targets.append({"source": text, "target": f"a {label}"})
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": f"a {label}"}]
        chats.append({"messages": messages})
    _write_jsonl(folder / "multilabel.jsonl", multilabel)
    _write_jsonl(folder / "targets.jsonl", targets)
    _write_jsonl(folder / "chats.jsonl", chats)
    _write_jsonl(folder / "texts.jsonl", [{"text": text} for text, _ in rows[:60]])

    sentences = [_tagged_sentence(draw) for _ in range(60)]
    (folder / "names.conll").write_text("\n".join(sentences), encoding="utf-8")


def _labelled_text(draw):
    label = draw.choice(list(TOPICS))
    words = draw.choices(TOPICS[label], k=3) + draw.choices(FILLER, k=draw.randint(1, 3))
    draw.shuffle(words)
    return " ".join(words), label


def _tagged_sentence(draw):
    lines = []
    for _ in range(2):
        lines.extend(f"{word}\tO\n" for word in draw.choices(FILLER, k=2))
        entity_type = draw.choice(list(NAMES))
        first, *rest = draw.choice(NAMES[entity_type]).split()
        lines.append(f"{first}\tB-{entity_type}\n")
        lines.extend(f"{word}\tI-{entity_type}\n" for word in rest)
    return "".join(lines)


def _write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def _write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
