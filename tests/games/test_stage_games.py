import numpy as np
import pytest
from scipy.optimize import linprog

from mf_agents import solve_stage_games
from mf_agents.planning.stage_games import methods, stage_gaps


def gaps_by_definition(payoffs, joint, concept):
    gaps = []
    for player in range(payoffs.shape[-1]):
        own, told = (
            np.moveaxis(array, 1 + player, 1).reshape(len(joint), joint.shape[1 + player], -1)
            for array in (payoffs[..., player], joint)
        )
        swapped = told @ own.swapaxes(1, 2)
        best = swapped.max(axis=2).sum(axis=1) if concept == "ce" else swapped.sum(axis=1).max(axis=1)
        gaps.append(best - np.trace(swapped, axis1=1, axis2=2))
    return np.transpose(gaps)


def awkward_games(counts, n):
    """Random, constant, duplicated, tied and nearly tied games."""
    rng, shape = np.random.default_rng(0), (n, *counts, len(counts))
    tied, duplicated = rng.integers(3, size=shape), rng.normal(size=shape)
    duplicated[:, 0] = duplicated[:, -1]
    nearly = [tied + size * rng.normal(size=shape) for size in (1e-5, 1e-7, 1e-9, 1e-12)]
    return np.concatenate([rng.normal(size=shape), np.ones(shape), duplicated, tied, *nearly])


def assert_solved(payoffs, joint, concept, tolerance=1e-7):
    axes = tuple(range(1, joint.ndim))
    assert joint.shape == payoffs.shape[:-1]
    assert joint.min() >= 0
    np.testing.assert_allclose(joint.sum(axis=axes), 1, atol=1e-12)
    centred = payoffs - payoffs.min(axis=axes, keepdims=True)
    assert (gaps_by_definition(centred, joint, concept) <= tolerance * centred.max(axis=axes)).all()
    if concept == "nash":
        product = 1
        for axis in axes:
            product = product * joint.sum(axis=tuple(set(axes) - {axis}), keepdims=True)
        np.testing.assert_allclose(joint, product, atol=1e-12)


@pytest.mark.parametrize("concept", ["nash", "cce", "ce"])
@pytest.mark.parametrize(
    ("counts", "n"),
    [
        ((3, 3), 500),
        ((2, 5), 100),
        ((10, 10), 20),
        ((3, 2, 3), 60),
        ((2,) * 6, 10),
        ((4,), 9),
        ((1, 3), 9),
        ((1, 1), 2),
    ],
)
def test_awkward_games_are_solved(counts, n, concept):
    payoffs = awkward_games(counts, n)
    tolerance = 1e-4 if concept == "nash" and len(counts) > 2 else 1e-7
    assert_solved(payoffs, solve_stage_games(payoffs, concept), concept, tolerance)
    if len(counts) == 2:
        payoffs[..., 1] = -payoffs[..., 0]
        assert_solved(payoffs, solve_stage_games(payoffs, concept), "nash")


def test_zero_sum_values_agree_with_linprog():
    for matrix in np.random.default_rng(0).normal(size=(20, 4, 6)):
        value = -1 / linprog(-np.ones(6), A_ub=matrix + 10, b_ub=np.ones(4)).fun - 10
        joint = solve_stage_games([np.stack([matrix, -matrix], axis=-1)])[0]
        assert (joint * matrix).sum() == pytest.approx(value, abs=1e-8)


def test_known_equilibria():
    inspection = [[[[3, 0], [0, 1]], [[0, 2], [1, 0]]]]
    np.testing.assert_allclose(solve_stage_games(inspection)[0], np.outer([2 / 3, 1 / 3], [1 / 4, 3 / 4]))
    stag_hunt = [[[[3, 3], [3, 0]], [[0, 3], [4, 4]]]]
    assert solve_stage_games(stag_hunt, "nash")[0, 1, 1] == solve_stage_games(stag_hunt, "ce")[0, 1, 1] == 1
    # Tossing a coin together leaves the most slack: a player who ignores it loses a half.
    meeting = np.eye(2)[None, :, :, None].repeat(2, axis=-1)
    np.testing.assert_allclose(solve_stage_games(meeting, "cce")[0], np.eye(2) / 2, atol=1e-9)
    # Jordan's three-player matching pennies has only the uniform equilibrium.
    a, b, c = np.indices((2, 2, 2))
    np.testing.assert_allclose(
        solve_stage_games([np.stack([a == b, b == c, c != a], axis=-1)]), 1 / 8, atol=1e-6
    )


@pytest.mark.parametrize("concept", ["nash", "cce", "ce"])
@pytest.mark.parametrize("counts", [(3, 3), (2, 2, 3)])
def test_an_answer_depends_on_its_own_game_alone_and_not_on_its_scale(counts, concept):
    payoffs = awkward_games(counts, 8)
    joint = solve_stage_games(payoffs, concept)
    np.testing.assert_array_equal(joint, [solve_stage_games([game], concept)[0] for game in payoffs])
    for scale in (1e-8, 1e8):
        np.testing.assert_allclose(
            solve_stage_games(scale * (payoffs[:8] + 5), concept), joint[:8], atol=1e-6
        )


@pytest.mark.parametrize("concept", ["cce", "ce"])
def test_the_checker_agrees_with_the_definition(concept):
    rng = np.random.default_rng(0)
    payoffs, joint = rng.normal(size=(9, 2, 3, 4, 3)), rng.dirichlet(np.ones(24), 9).reshape(9, 2, 3, 4)
    np.testing.assert_allclose(
        stage_gaps(payoffs, joint, concept), gaps_by_definition(payoffs, joint, concept), atol=1e-12
    )


def nonsense(payoffs, counts, **options):
    """Uniform play, NaN and zeros in turn."""
    return np.resize([1, np.nan, 0], (len(payoffs), 1)) * np.full(payoffs.shape[:2], 1 / payoffs.shape[1])


@pytest.mark.parametrize(
    ("concept", "zero_sum"), [("nash", True), ("nash", False), ("cce", False), ("ce", False)]
)
def test_a_wrong_answer_is_caught_and_the_next_method_takes_over(monkeypatch, concept, zero_sum):
    payoffs = awkward_games((3, 3), 6)
    if zero_sum:
        payoffs[..., 1] = -payoffs[..., 0]
    for name in ("_saddle_points", "_lemke_howson", "_least_regret"):
        monkeypatch.setattr(methods, name, nonsense)
    if zero_sum or concept != "nash":
        monkeypatch.setattr(methods, "_barrier_path", nonsense)
    assert_solved(payoffs, solve_stage_games(payoffs, concept), concept)
    for name in ("_barrier_path", "_saddle_points_by_highs", "_least_regret_by_highs"):
        monkeypatch.setattr(methods, name, nonsense)
    with pytest.raises(RuntimeError, match="no method found"):
        solve_stage_games(payoffs, concept)


def test_inputs_are_left_alone_and_may_be_empty():
    payoffs = np.asfortranarray(awkward_games((2, 3), 2), dtype=np.float32)
    payoffs.flags.writeable = False
    assert_solved(payoffs.astype(float), solve_stage_games(payoffs), "nash")
    assert solve_stage_games(np.zeros((0, 2, 3, 2)), "ce").shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("payoffs", "concept", "message"),
    [
        (np.zeros((3, 3, 2)), "nash", "shape"),
        (np.zeros((1, 0, 3, 2)), "nash", "shape"),
        (np.full((1, 2, 2, 2), np.nan), "nash", "NaN"),
        (np.zeros((1, 2, 2, 2)), "Nash", "Did you mean"),
        (
            np.stack([np.eye(100), np.roll(np.eye(100), 1, 0), np.eye(100)], -1)[None, :, :, None],
            "ce",
            "limit",
        ),
    ],
)
def test_bad_input_is_named(payoffs, concept, message):
    with pytest.raises(ValueError, match=message):
        solve_stage_games(payoffs, concept)


def with_penalised_actions(payoffs, penalty, zero_sum=False):
    """Each player gets a further, last action: its first one, at a cost."""
    for player in range(payoffs.shape[-1]):
        extra = payoffs.take([0], axis=1 + player)
        extra[..., player] -= penalty
        if zero_sum:
            extra[..., 1 - player] += penalty
        payoffs = np.concatenate([payoffs, extra], axis=1 + player)
    return payoffs


@pytest.mark.parametrize("concept", ["nash", "cce", "ce"])
@pytest.mark.parametrize(("counts", "zero_sum"), [((3, 3), True), ((3, 4), False), ((2, 2, 3), False)])
def test_a_dominated_actions_penalty_changes_nothing(counts, zero_sum, concept):
    payoffs = np.random.default_rng(0).normal(size=(40, *counts, len(counts)))
    if zero_sum:
        payoffs[..., 1] = -payoffs[..., 0]
    mild = solve_stage_games(with_penalised_actions(payoffs, 1e3, zero_sum), concept)
    assert_solved(payoffs, mild[:, *(slice(count) for count in counts)], concept, 1e-4)
    for penalty in (1e9, 1e13):
        harsh = solve_stage_games(with_penalised_actions(payoffs, penalty, zero_sum), concept)
        np.testing.assert_array_equal(harsh, mild)


def test_a_penalty_against_only_one_reply_changes_nothing():
    first = np.array([[2, -1], [-1, 1], [2, -1e12]])
    joint = solve_stage_games([np.stack([first, -first], axis=-1)])[0]
    np.testing.assert_allclose(joint, np.outer([0.4, 0.6, 0], [0.4, 0.6]), atol=1e-9)


@pytest.mark.parametrize("concept", ["nash", "cce", "ce"])
def test_illegal_actions_are_neither_played_nor_read(concept):
    rng = np.random.default_rng(0)
    payoffs = rng.normal(size=(30, 4, 5, 2))
    legal = [rng.permuted(np.tile(np.arange(count) < 3, (30, 1)), axis=1) for count in (4, 5)]
    allowed = legal[0][:, :, None] & legal[1][:, None]
    payoffs[~allowed] = 1e15
    joint = solve_stage_games(payoffs, concept, legal)
    assert_solved(payoffs[allowed].reshape(30, 3, 3, 2), joint[allowed].reshape(30, 3, 3), concept)
    legal[1][7] = False
    with pytest.raises(ValueError, match="player 1 has no legal action in stage game 7"):
        solve_stage_games(payoffs, concept, legal)


@pytest.mark.parametrize("size", [17, 60])
def test_large_correlated_equilibria_are_found(size):
    rng, cycle = np.random.default_rng(0), np.eye(size)
    first = rng.random((size, size))
    pairs = [(first, 0.2 * rng.random(first.shape) - first), (cycle, np.roll(cycle, 1, 0))]
    payoffs = np.array([np.stack(pair, axis=-1) for pair in pairs])
    assert_solved(payoffs, solve_stage_games(payoffs, "ce"), "ce")
