"""On every task, the fast path and the ways to save memory change the cost and not the mathematics."""

import numpy as np
import pytest
import tiny
import torch

from fedloom.models import memory
from fedloom.models.fast import attention, cpu_kernels
from fedloom.models.fast.runner import FastModelRunner

CASES = [
    *[("spans", kind) for kind in ("bert", "distilbert", "roberta")],
    *[("text", kind) for kind in ("gpt2", "llama", "qwen2", "qwen3")],
    *[("target", kind) for kind in ("t5", "mt5", "bart")],
    ("chat", "llama"),
    ("completion", "gpt2"),
    ("labels", "bert"),
]
ONE_EACH = [
    ("label", "bert"),
    ("spans", "bert"),
    ("text", "gpt2"),
    ("chat", "llama"),
    ("target", "t5"),
    ("target", "bart"),
]
STEPS = {"algorithm": "fedavg", "batch_size": 8, "dropout": 0, "head_init": "random"}
GRADIENT = {"algorithm": "fedsgd", "epochs": 1, "dropout": 0, "head_init": "random"}


def error_against_reference(bench, **options):
    fast, reference = bench(**options), bench(**options, reference=True)
    assert isinstance(fast.runner, FastModelRunner)
    assert not isinstance(reference.runner, FastModelRunner)
    return tiny.relative_error(fast.first_update(), reference.first_update())


@pytest.mark.parametrize(("form", "kind"), CASES)
@pytest.mark.parametrize("tune", ["full", "last:1", "lora"])
@pytest.mark.grid(every=21)
def test_update_equals_the_reference(bench, job, form, kind, tune):
    assert error_against_reference(bench, **job(form, kind), **STEPS, tune=tune) < 1e-3


@pytest.mark.grid(every=5)
@pytest.mark.parametrize(("form", "kind"), CASES)
def test_gradient_equals_the_reference_when_texts_outgrow_a_window(bench, job, form, kind):
    windows = {"windows": 3} if form == "labels" else {}
    assert error_against_reference(bench, **job(form, kind), **GRADIENT, **windows, max_length=12) < 1e-5


@pytest.mark.parametrize("tune", ["head", "last:1"])
@pytest.mark.parametrize("form", ["label", "spans"])
def test_cached_frozen_layers_equal_the_reference_in_windows(bench, job, form, tune):
    options = job(form) | GRADIENT | {"max_length": 12, "tune": tune} | ({"windows": 3} if form == "label" else {})
    assert bench(**options).runner.caches_frozen
    assert error_against_reference(bench, **options) < 1e-5


@pytest.mark.skipif(not cpu_kernels.has_onednn(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("kernel", ["onednn", "mixed"])
def test_each_kernel_takes_gpt2s_transposed_weights(bench, job, kernel):
    assert error_against_reference(bench, **job("text"), **GRADIENT, kernel=kernel) < 1e-5


@pytest.mark.grid(every=15)
@pytest.mark.parametrize(("form", "kind"), ONE_EACH)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nothing_of_an_earlier_gradient_is_left_in_the_next(bench, job, form, kind, precision):
    each = bench(**job(form, kind), **GRADIENT, precision=precision, limit=20, micro_batch=64)
    first = each.first_update()
    each.runner.gradient.fill_(torch.nan)
    assert torch.equal(each.first_update(), first)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(("form", "kind"), ONE_EACH)
def test_attention_under_a_dropout_that_drops_nothing_equals_the_fused_one(bench, job, monkeypatch, form, kind):
    def update(dropout, precision):
        return bench(**job(form, kind), **GRADIENT | {"dropout": dropout}, precision=precision, limit=20).first_update()

    monkeypatch.setattr(attention, "_MIN_FUSED_TRAINING_LENGTH", 1)
    fused = update(0, "fp32")
    assert 0 < tiny.relative_error(update(1e-9, "fp32"), fused) < 1e-5
    short = update(1e-9, "bf16")
    monkeypatch.setattr(attention, "_MIN_BF16_LENGTH", 1)
    assert not torch.equal(long := update(1e-9, "bf16"), short)
    assert max(tiny.relative_error(each, fused) for each in (short, long)) < 0.1


@pytest.mark.parametrize("form", ["text", "target"])
def test_logits_in_chunks_add_up_to_the_whole(bench, job, form):
    whole, chunked = (bench(**job(form), **GRADIENT) for _ in range(2))
    chunked.runner.logits_chunk_size = 7
    assert 0 < tiny.relative_error(chunked.first_update(), whole.first_update()) < 1e-5
    first, second = (
        each.federation.evaluate(each.start, each.federation.clients, "val")[0] for each in (whole, chunked)
    )
    assert first == pytest.approx(second)


@pytest.mark.grid(every=5)
@pytest.mark.parametrize(("form", "kind"), ONE_EACH)
@pytest.mark.parametrize("reference", [False, True])
def test_checkpointing_keeps_less_and_gives_the_same_gradient_under_dropout(
    bench, job, monkeypatch, form, kind, reference
):
    monkeypatch.setattr("fedloom.config.plan.Plan.shares_passes", False)  # so that both draw the same masks

    def update_and_floats(checkpointing):
        each, kept = (
            bench(**job(form, kind), **GRADIENT | {"dropout": 0.1}, reference=reference, checkpointing=checkpointing),
            [],
        )
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: kept.append(saved.numel()) or saved, lambda saved: saved
        ):
            return each.first_update(), sum(kept)

    (plain, floats), (again, fewer) = update_and_floats("off"), update_and_floats("on")
    assert tiny.relative_error(again, plain) < 1e-6
    assert fewer < 0.7 * floats


def test_a_micro_batch_shrinks_to_fit_memory_and_then_checkpoints(bench, job, monkeypatch):
    roomy = bench(**job("text"), **GRADIENT)
    longest = int(roomy.simulation.examples.tokens.lengths.max())
    row, weights = longest * memory.token_bytes(roomy.runner, longest, False), 24 * roomy.layout.trained
    assert (roomy.runner.micro_batch_tokens, roomy.runner.gradient_checkpointing) == (2048, False)
    for rows, gradient_checkpointing in [(4, False), (1, True)]:
        monkeypatch.setattr(memory, "free_bytes", lambda device, rows=rows: weights + rows * row)
        tight = bench(**job("text"), **GRADIENT)
        assert tight.runner.micro_batch_tokens < rows * longest * (3 if gradient_checkpointing else 1)
        assert tight.runner.gradient_checkpointing == gradient_checkpointing
        assert tiny.relative_error(tight.first_update(), roomy.first_update()) < 1e-5


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(("form", "kind"), ONE_EACH)
@pytest.mark.parametrize("reference", [False, True])
def test_a_bf16_base_stores_frozen_matrices_in_bf16_and_stays_near_fp32(bench, job, form, kind, reference):
    options = job(form, kind) | GRADIENT | {"tune": "lora", "reference": reference, "limit": 20}
    exact, halved = bench(**options), bench(**options, base_precision="bf16", precision="auto")
    assert halved.runner.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert {parameter.dtype for parameter in halved.runner.parameters.values()} == {torch.float32}
    halved.start = exact.start
    assert 1e-4 < tiny.relative_error(halved.first_update(), exact.first_update()) < 0.1


@pytest.mark.grid(every=5)
@pytest.mark.parametrize(
    ("form", "kind"), [("spans", "bert"), ("text", "gpt2"), ("text", "llama"), ("target", "t5"), ("target", "bart")]
)
def test_dropout_perturbs_the_logits_as_much_as_in_the_stock_model(bench, job, form, kind):
    def noise(reference):
        each = bench(**job(form, kind), dropout=0.2, head_init="random", reference=reference)
        runner, tokens = each.runner, each.simulation.examples.tokens
        rows = np.tile(np.arange(len(tokens)), 6)
        with runner.training(seed=0):
            shaken = runner.infer(tokens, rows, lambda features, _: runner.logits(features))
        return float((shaken - runner.infer(tokens, rows, lambda features, _: runner.logits(features))).square().mean())

    assert noise(False) == pytest.approx(noise(True), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "kind"), CASES)
def test_update_equals_the_reference_on_a_gpu(bench, job, form, kind):
    assert error_against_reference(bench, **job(form, kind), **STEPS, device="cuda") < 1e-3
