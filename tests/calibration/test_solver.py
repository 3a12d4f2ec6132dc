"""Statistics and the solver against their textbook forms."""

import pytest
import torch

from prunus.calibration import solver, statistics
from prunus.calibration.statistics import Statistics


def problem(columns, rows=200):
    torch.manual_seed(0)
    x = torch.randn(rows, columns).double() @ torch.randn(columns, columns).double()
    return x.T @ x / rows, torch.randn(5, columns).double()


def test_moments_survive_a_large_mean_and_half_precision(monkeypatch):
    monkeypatch.setattr(statistics, "BLOCK", 4)
    torch.manual_seed(0)
    x = (torch.randn(3000, 10) + 1000).half()
    found, diagonal = Statistics(10, x), Statistics(10, x, full=False)
    for rows in x.split(700):
        found.add(rows)
        diagonal.add(rows)
    want = x.double().T.cov(correction=0).float()
    torch.testing.assert_close(found.moments(centred=True), want, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.moments(), (x.double().T @ x.double() / 3000).float())
    torch.testing.assert_close(diagonal.moments(centred=True), want.diagonal(), atol=1e-3, rtol=0)


def test_refit_is_ridge_regression():
    moments, weight = problem(12)
    kept = torch.arange(12) % 3 > 0
    damped = moments + solver.damping(moments) * torch.eye(12)
    want = torch.linalg.solve(damped[kept][:, kept], damped[kept] @ weight.T).T
    got = solver.refit(moments, weight, kept)
    torch.testing.assert_close(got[:, kept], want)
    assert not got[:, ~kept].any()


def test_a_fit_to_few_rows_shrinks_only_what_is_noise():
    torch.manual_seed(0)
    x, kept = torch.randn(60, 42).double(), torch.arange(42) < 40
    x[:, 41] = x[:, 0]
    moments, (noise, twin) = x.T @ x / 60, torch.eye(42).double()[40:].split(1)
    plain, shrunk = (solver.refit(moments, noise, kept, rows) for rows in (torch.inf, 60))
    assert shrunk.norm() < 0.5 * plain.norm()  # the right weight is zero
    assert solver.refit(moments, twin, kept, 60)[0, 0] > 0.9


@pytest.mark.parametrize("size", [1, 3])
def test_elimination_is_the_exhaustive_greedy_search(size):
    moments, weight = problem(8 * size)
    columns = torch.arange(8 * size).view(8, size)
    damped = moments + solver.damping(moments) * torch.eye(8 * size)

    def loss(gone):
        kept = ~torch.isin(torch.arange(8 * size), columns[gone])
        change = weight - solver.refit(moments, weight, kept)
        return float((change @ damped @ change.T).trace())

    order = []
    for _ in range(8):
        order.append(min(set(range(8)) - set(order), key=lambda unit: loss([*order, unit])))
    scores = solver.eliminate(solver.inverse(moments), weight, columns)
    assert scores.argsort().tolist() == order
    assert float(scores.min()) == pytest.approx(loss(order[:1]))


def test_one_of_each_pair_of_duplicates_stays_when_many_go_at_once():
    torch.manual_seed(0)
    x = torch.randn(2000, 100).repeat(1, 2)
    weight, columns = torch.randn(64, 200), torch.arange(200)[:, None]
    scores = solver.eliminate(solver.inverse(x.T @ x / 2000), weight, columns, keep=100)
    assert scores.isinf().view(2, 100).sum(0).tolist() == [1] * 100


def test_sections_each_lose_their_own_worst():
    weight = torch.tensor([[1.0, 9, 5, 900, 100, 500]])
    scores = solver.eliminate(torch.eye(6), weight, torch.arange(6)[:, None], sections=2, keep=2)
    assert scores.isfinite().nonzero().flatten().tolist() == [0, 4]
