import pytest
import torch

from fedloom.models.optim import FlatOptimizer

STOCK = {
    FlatOptimizer("sgd"): lambda weights: torch.optim.SGD(weights),
    FlatOptimizer("sgd", momentum=0.8): lambda weights: torch.optim.SGD(weights, momentum=0.8),
    FlatOptimizer("adam"): torch.optim.Adam,
    FlatOptimizer("adamw", decay=0.3): lambda weights: torch.optim.AdamW(weights, weight_decay=0.3),
    FlatOptimizer("adagrad"): torch.optim.Adagrad,
}


@pytest.mark.parametrize("rule", STOCK)
def test_each_optimizer_matches_torch(rule):
    draw = torch.Generator().manual_seed(0)
    ours = torch.randn(2**19 + 50, generator=draw)
    theirs, moments = ours.clone().requires_grad_(), [torch.zeros_like(ours) for _ in range(rule.moments)]
    stock = STOCK[rule]([theirs])
    for done, rate in enumerate([0.1, 0.3, 0.05, 0.2]):
        theirs.grad, stock.param_groups[0]["lr"] = torch.randn(len(ours), generator=draw), rate
        rule.step(ours, theirs.grad.clone(), moments, done, rate)
        stock.step()
    assert torch.allclose(ours, theirs, atol=1e-5)


def test_yogi_worked_by_hand():
    weights, moments = torch.zeros(2), [torch.zeros(2), torch.zeros(2)]
    FlatOptimizer("yogi").step(weights, torch.tensor([100.0, 100.0]), moments, 0, 1.0)
    FlatOptimizer("yogi").step(weights, torch.tensor([2.0, 200.0]), moments, 1, 1.0)
    # v is 10 after the first step. Then 2² is below it and 200² above, so it moves by a thousandth of each.
    assert moments[1].tolist() == pytest.approx([10 - 0.004, 10 + 40])
    expected = [-1 - m / 0.19 / (v / 0.001999) ** 0.5 for m, v in [(9.2, 9.996), (29, 50)]]
    assert weights.tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam", "adagrad", "yogi"])
def test_the_first_step_needs_no_state(name):
    rule, gradient, weights = FlatOptimizer(name, momentum=0.9), torch.tensor([3.0, -1e-8, 1e-10, 0.0]), torch.zeros(4)
    rule.step(weights, gradient.clone(), [torch.zeros(4) for _ in range(rule.moments)], 0, 0.1)
    assert rule.first_step(gradient, 0.1) == 0
    assert torch.allclose(gradient, weights)
