import numpy as np
import pytest
from scipy.sparse import csr_array

from mf_agents.mean_field.estimates.visits import Visits
from mf_agents.mean_field.general_class import priors, regression
from mf_agents.mean_field.general_class.reward_table import penalties, smoothed_table
from mf_agents.mean_field.general_class.rewards import CellRewards
from mf_agents.mean_field.general_class.samples import Stages
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_envs.mean_field.models.timeline import Timeline


def test_the_sparse_regression_keeps_the_true_terms_and_knows_their_evidence():
    rng = np.random.default_rng(0)
    design, owners = rng.standard_normal((400, 24)), np.arange(24) // 3
    targets = design[:, 3:6] @ [1, -2, 0.5] + rng.standard_normal(400)
    columns = np.column_stack([targets, design * 10.0**owners])
    fit = regression.SparseRegression(columns.T @ columns, owners, np.full(8, 4.0), 400, ModelSettings())

    best, squares = np.linalg.lstsq(design[:, 3:6], targets)[:2]
    assert list(fit.kept) == [3, 4, 5]
    assert 10 * fit.means[3:6] == pytest.approx(best, rel=0.02)
    # Schwarz's criterion approximates the log Bayes factor.
    schwarz = (400 * np.log(targets @ targets / squares[0]) - 3 * np.log(400)) / 2
    assert fit.evidence == pytest.approx(schwarz, rel=0.02)


def test_the_spread_gram_is_that_of_the_whole_design():
    values = np.random.default_rng(0).standard_normal((5, 2))
    # Column 0 is shared, and column 1 has a coefficient for each of two runs.
    design = np.column_stack([values[:, 0], values[:, 1:] * np.diag([2, -3])[[0, 0, 1, 1, 1]]])
    targets, scales = np.array([[0, 1], [0, 2]]), np.array([[1.0, 2], [1, -3]])
    gram = regression.spread_gram(values, np.array([0, 2, 5]), np.arange(2), targets, scales, 3)
    assert gram == pytest.approx(design.T @ design)


def test_nested_contrasts_are_those_of_generalised_least_squares():
    rng, inner = np.random.default_rng(0), np.array([0, 0, 1, 1, 1, 2, 3, 3])
    values, weights, outer = rng.standard_normal((8, 3)), rng.uniform(1, 5, 8), inner // 2
    contrasts = regression.nested_contrasts(values, weights, inner, outer, 0.3, np.array([2.0, 0.5]))
    shared = 0.3 * (inner[:, None] == inner) + (outer[:, None] == outer) * np.array([2.0, 0.5])[outer]
    expected = values.T @ np.linalg.solve(np.diag(1 / weights) + shared, values)
    assert contrasts.T @ contrasts == pytest.approx(expected)


@pytest.mark.parametrize(
    ("draw", "tolerance"),
    [
        (lambda rng, size: rng.standard_cauchy(size), 0.05),
        (lambda rng, size: 100.0 * (rng.random(size) < 0.01) - 1, 0.15),
        (lambda rng, size: rng.pareto(2.5, size) - 2 / 3, 0.02),
    ],
)
def test_the_weighted_mean_is_right_under_heavy_tails_and_under_skew(draw, tolerance):
    rewards, cells = draw(np.random.default_rng(0), (10_000, 4)), np.arange(10_000)
    ones, means = np.ones(10_000), rewards.mean(axis=1)
    noise = CellRewards(
        means, 4 * ones, 4 * rewards.var(axis=1), ones, cells % 50, cells % 5, 0 * cells
    ).noise
    assert abs(np.average(means, weights=1 / noise(ModelSettings()))) < tolerance


def smoothed(truth, samples, rng):
    n_states, n_actions, _ = truth.shape
    counts = rng.multinomial(samples, truth).reshape(-1, n_states).astype(float)
    tyings = priors.ways_to_tie(1, n_states, n_actions, False)
    estimate = (
        priors.smoothed_rows(csr_array(counts), tyings, ModelSettings())[0].toarray().reshape(truth.shape)
    )
    return estimate, counts.reshape(truth.shape) / np.maximum(samples, 1)[..., None]


def test_rows_of_a_line_share_their_samples_but_its_ends_do_not():
    targets = (np.arange(30)[:, None, None] + np.array([-1, 1])[:, None] + [-1, 0, 1]).clip(0, 29)
    truth = np.einsum("sakt,k->sat", np.eye(30)[targets], [0.2, 0.6, 0.2])
    samples = np.full((30, 2), 20)
    samples[15] = 0
    estimate, frequencies = smoothed(truth, samples, np.random.default_rng(0))
    assert np.abs(estimate - truth)[2:-2].mean() < 0.35 * np.abs(frequencies - truth)[2:14].mean()
    assert estimate[15] == pytest.approx(truth[15], abs=0.06)
    assert estimate[0, 0, 0] > 0.95


def test_the_edges_of_a_torus_share_their_samples_too():
    cells = np.indices((8, 8)).reshape(2, -1).T
    truth = np.eye(64)[(cells[:, None] + [(0, 0), (0, 1), (1, 0), (0, -1)]) % 8 @ [8, 1]].mean(axis=1)[
        :, None
    ]
    estimate, frequencies = smoothed(truth, np.full((64, 1), 1000), np.random.default_rng(0))
    assert np.abs(estimate - truth).mean() < 0.4 * np.abs(frequencies - truth).mean()


def test_unrelated_rows_keep_their_own_frequencies():
    rng = np.random.default_rng(0)
    estimate, frequencies = smoothed(rng.dirichlet(np.full(20, 0.1), (20, 3)), np.full((20, 3), 200), rng)
    assert estimate == pytest.approx(frequencies, abs=0.02)


def test_a_start_is_smoothed_only_if_it_looks_uniform():
    rng = np.random.default_rng(0)
    even = priors.smoothed_start(rng.multinomial(400, np.full(200, 0.005)).astype(float))
    assert even == pytest.approx(0.005, rel=0.25)
    assert priors.smoothed_start(np.array([900.0, 0, 100, 0])) == pytest.approx([0.9, 0, 0.1, 0], abs=0.005)


def test_the_table_pools_over_steps_and_keeps_a_step_that_differs():
    rng = np.random.default_rng(0)
    truth = np.tile(3 * rng.standard_normal((5, 3)), (30, 1, 1))
    truth[7, 2, 1] += 20
    precisions = np.ones(truth.shape)
    precisions[20] = 0
    table, _ = smoothed_table(
        truth + rng.standard_normal(truth.shape), precisions, 0 * precisions, Stages(Timeline(30)), 2.0
    )
    assert np.abs(table - truth).mean() < 0.35
    assert table[7, 2, 1] == pytest.approx(truth[7, 2, 1], abs=3)


def test_penalties_are_told_from_prizes_and_from_ordinary_differences():
    rewards, seen = np.random.default_rng(0).random((2, 10, 3)), np.ones((2, 10, 3), dtype=bool)
    prized, fined = rewards.copy(), rewards.copy()
    prized[:, 0, 0] += 1e4
    fined[:, :, 1:] -= 1e4
    assert not penalties(rewards, seen).any() and not penalties(prized, seen).any()
    assert penalties(fined, seen) == pytest.approx(fined - rewards, abs=1)


def test_merged_visits_have_the_moments_of_their_samples():
    rng = np.random.default_rng(0)
    rows, rewards, ones = rng.integers(3, size=50), 1e9 + rng.standard_normal(50), np.ones(50)
    first, second = (
        Visits(rows[part], 0 * rows[part], ones[part], rewards[part], 0 * ones[part]).merged()
        for part in (slice(20), slice(20, None))
    )
    both = first + second
    assert both.means - 1e9 == pytest.approx(
        [(rewards - 1e9)[rows == row].mean() for row in range(3)], abs=1e-6
    )
    assert both.scatters / both.counts == pytest.approx(
        [rewards[rows == row].var() for row in range(3)], rel=1e-5
    )
