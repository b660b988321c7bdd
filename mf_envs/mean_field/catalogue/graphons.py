"""The two graphon games of Cui and Koeppl, as their repository tudkcui/gmfg-learning defines them."""

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.models.graphon import Graphon, GraphonModel
from mf_envs.mean_field.models.rewards import Batched

GRAPHONS = {
    "uniform_attachment": lambda own, other: 1 - max(own, other),
    "ranked_attachment": lambda own, other: 1 - own * other,
    "erdos_renyi": lambda own, other: 0.5,
}


def graphon_sis(
    graphon: str | Graphon = "uniform_attachment",
    horizon: int = 50,
    n_classes: int | None = None,
    infection: float = 0.8,
    recovery: float = 0.2,
    illness_cost: float = 2.0,
    care_cost: float = 0.5,
) -> GraphonModel:
    """An epidemic on a graphon. Half start infected, and taking care rules out infection at a cost.

    Args:
        graphon: "uniform_attachment" (1 − max(α, β)), "ranked_attachment" (1 − αβ), "erdos_renyi" (0.5),
            or your own function, matrix or NetworkX graph.
        horizon: The number of steps.
        n_classes: The number of indices α, for a named graphon or a function; by default 101.
        infection: A careless agent's risk is this times the infected share of its neighbourhood, up to 1.
        recovery: The probability of recovering in a step.
        illness_cost: What each infected step costs.
        care_cost: What each careful step costs.
    """
    infection = checks.real_number("infection", infection, 0)
    recovery = checks.real_number("recovery", recovery, 0, 1)
    safe = np.array([[[1, 0], [1, 0]], [[recovery, 1 - recovery]] * 2], dtype=np.float64)

    def transition(steps: Ints, neighbourhoods: Floats) -> Floats:
        moves, risk = safe[None].repeat(len(steps), axis=0), np.minimum(infection * neighbourhoods[:, 1], 1)
        moves[:, 0, 0, 0], moves[:, 0, 0, 1] = 1 - risk, risk
        return moves

    costs = (
        [0, checks.real_number("illness_cost", illness_cost)],
        [0, checks.real_number("care_cost", care_cost)],
    )
    return GraphonModel(
        _named(graphon),
        horizon,
        [0.5, 0.5],
        2,
        Batched(transition),
        -np.add.outer(*costs),
        n_classes=n_classes,
        state_names=["susceptible", "infected"],
        action_names=["careless", "careful"],
    )


def graphon_investment(
    graphon: str | Graphon = "uniform_attachment",
    horizon: int = 50,
    n_classes: int | None = None,
    n_qualities: int = 10,
    profit: float = 0.3,
    investment_cost: float = 2.0,
) -> GraphonModel:
    """Firms on a graphon invest in quality, which pays less where their neighbours' is high.

    Args:
        graphon: "uniform_attachment" (1 − max(α, β)), "ranked_attachment" (1 − αβ), "erdos_renyi" (0.5),
            or your own function, matrix or NetworkX graph.
        horizon: The number of steps.
        n_classes: The number of indices α, for a named graphon or a function; by default 101.
        n_qualities: The levels Q of quality. All start at 0, and investing raises q by one with
            probability (Q − 1 − q) / Q.
        profit: A step pays this times q / (1 + the neighbourhood's total quality).
        investment_cost: What investing costs.
    """
    size = checks.whole_number("n_qualities", n_qualities)
    checks.refuse_oversize("the local transitions", size, 2, size)
    profit = checks.real_number("profit", profit)
    costs = [0, checks.real_number("investment_cost", investment_cost)]
    qualities, stay = np.arange(size), np.eye(size)
    success = ((size - 1 - qualities) / size)[:, None]

    def reward(steps: Ints, neighbourhoods: Floats) -> Floats:
        earned = np.outer(profit / (1 + neighbourhoods @ qualities), qualities)
        return np.stack([earned - cost for cost in costs], axis=-1)

    return GraphonModel(
        _named(graphon),
        horizon,
        stay[0],
        2,
        np.stack([stay, (1 - success) * stay + success * np.eye(size, k=1)], axis=1),
        Batched(reward),
        n_classes=n_classes,
        state_names=[f"quality {quality}" for quality in qualities],
        action_names=["wait", "invest"],
    )


def _named(graphon: str | Graphon) -> Graphon:
    return GRAPHONS[checks.one_of("graphon", graphon, GRAPHONS)] if isinstance(graphon, str) else graphon
