from types import SimpleNamespace

import pytest
import torch

from fedloom.algorithms.base import ServerRound
from fedloom.algorithms.fedavg import FedAvg
from fedloom.models.flat_params import ParamLayout, ParamSlice
from fedloom.protocol.messages import MetricCounts, Update
from fedloom.server.accumulators import NotFinite, Sum
from fedloom.server.updates import RunningMean

# One dense weight, then a table of three embeddings of width one.
LAYOUT = ParamLayout(
    {"dense": ParamSlice(0, (1,)), "table": ParamSlice(1, (3, 1))},
    trained=4,
    size=4,
    table=ParamSlice(1, (3, 1)),
    head=None,
)
SMALL = Update(torch.tensor([4.0, 8.0]), torch.tensor([2]), shrink=-0.4, weight=1, loss=2.0, count=1)
LARGE = Update(torch.tensor([-4.0, 4.0, 0.0, 4.0]), None, shrink=0.0, weight=3, loss=3.0, count=3)


def mean_of(**updates):
    accumulator = RunningMean(LAYOUT, torch.empty(4))
    for name, update in updates.items():
        accumulator.add(name, update)
    return accumulator


def test_a_weighted_average_worked_by_hand():
    weights, mean = torch.tensor([10.0, 20.0, 30.0, 40.0]), mean_of(small=SMALL, large=LARGE).finish()
    FedAvg(SimpleNamespace(server_optimizer=None)).server_update(ServerRound(1, weights, mean, {}))
    # small ends at 0.6 × weights + (4, 0, 0, 8) = (10, 12, 18, 32), large at (6, 24, 30, 44); they count 1 : 3.
    assert weights.tolist() == pytest.approx([7, 21, 27, 41])
    assert mean.loss == 5 / 4


def test_merged_workers_equal_one():
    first, whole = mean_of(small=SMALL), mean_of(small=SMALL, large=LARGE).finish()
    first.merge(mean_of(large=LARGE))
    merged = first.finish()
    assert (merged.values.tolist(), merged.shrink, merged.loss) == (whole.values.tolist(), whole.shrink, whole.loss)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), float("-inf")])
def test_an_update_that_is_not_finite_leaves_no_trace(bad):
    accumulator = mean_of(large=LARGE)
    with pytest.raises(NotFinite):
        accumulator.add("bad", Update(torch.tensor([1.0, bad]), torch.tensor([0]), 0.0, 1, 1.0, 1))
    assert accumulator.finish().values.tolist() == LARGE.values.tolist()
    assert list(accumulator.records) == ["large"]


def test_sums_keep_integers_and_gather_records():
    first, second = (Sum(record=lambda metric_counts: int(metric_counts.counts["rows"])) for _ in range(2))
    first.add("a", MetricCounts({"rows": torch.tensor(2**53 + 1)}))
    second.add("b", MetricCounts({"rows": torch.tensor(2)}))
    first.merge(second)
    assert first.finish()["rows"].item() == 2**53 + 3
    assert first.records == {"a": 2**53 + 1, "b": 2}
