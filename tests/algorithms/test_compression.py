import pytest
import tiny
import torch

from fedloom.algorithms.compression import decompress, keep_largest, quantise
from fedloom.protocol.messages import Update, payload_bytes
from fedloom.protocol.serialization import from_bytes, to_bytes


def update_of(values):
    return Update(values, None, shrink=0.0, weight=1, loss=0.0, count=1)


@pytest.mark.parametrize(("kind", "ratio", "step"), [("fp16", 2, 2**-11), ("int8", 4, 1 / 254)])
def test_tiny_values_survive_in_fewer_bytes(kind, ratio, step):
    values = torch.randn(10_000, generator=torch.Generator().manual_seed(0)) * 1e-9
    values[:256], values[300] = 0, 50
    sent = from_bytes(to_bytes(quantise(update_of(values), kind)))
    errors = (decompress(sent, 10_000).values - values).abs()
    assert payload_bytes(sent) == pytest.approx(4 * 10_000 / ratio, rel=0.02)
    assert errors[:256].max() == 0
    assert errors[512:].max() <= 1.001 * step * values[512:].abs().max()


def test_top_k_worked_by_hand():
    owed = torch.tensor([1.0, -8.0, 0.5, 4.0, -2.0])
    first = decompress(keep_largest(update_of(None), owed, "topk:0.4"), 5)
    assert (first.values.tolist(), owed.tolist()) == ([0, -8, 0, 4, 0], [1, 0, 0.5, 0, -2])
    second = decompress(keep_largest(update_of(None), owed.add_(torch.tensor([3.0, 1, 0, 0, 0])), "topk:0.4"), 5)
    assert (second.values.tolist(), owed.tolist()) == ([4, 0, 0, 0, -2], [0, 1, 0.5, 0, 0])


@pytest.mark.parametrize(("values", "sent"), [([2.0] * 100, 10), ([0.0] * 97 + [1.0] * 3, 3), ([0.0] * 100, 0)])
def test_top_k_keeps_to_its_count_among_ties_and_sends_no_zeros(values, sent):
    update = keep_largest(update_of(None), torch.tensor(values), "topk:0.1")
    assert len(update.places) == decompress(update, 100).values.count_nonzero() == sent


@pytest.mark.parametrize("spec", ["int8", "fp16", "topk:0.05"])
def test_a_value_that_is_not_finite_still_arrives_as_one(spec):
    values = torch.ones(100).index_fill_(0, torch.tensor(7), torch.nan)
    sent = keep_largest(update_of(None), values, spec) if "topk" in spec else quantise(update_of(values), spec)
    assert not decompress(sent, 100).values.isfinite().all()


def test_what_top_k_holds_back_is_owed_and_nothing_is_lost(bench):
    whole, cut = bench(clients=1), bench(clients=1, compress="topk:0.02")
    sent, owed = cut.first_update(), {"kept": torch.empty(cut.layout.trained)}
    cut.clients["client-1"].store.load(1, owed)
    assert tiny.relative_error(sent, whole.first_update()) > 0.5
    assert tiny.relative_error(sent + owed["kept"], whole.first_update()) < 1e-6


@pytest.mark.parametrize(("spec", "ratio"), [("none", 1), ("fp16", 2), ("int8", 4), ("topk:0.05", 4 / 6 / 0.05)])
def test_bytes_are_counted_each_way(bench, spec, ratio):
    each = bench(compress=spec, val=0, head_init="random", rounds=1, tune="last:2")
    each.run()
    assert each.records[1]["bytes_down"] == 3 * 4 * each.layout.size
    assert each.records[1]["bytes_up"] == pytest.approx(3 * 4 * each.layout.trained / ratio, rel=0.02)
