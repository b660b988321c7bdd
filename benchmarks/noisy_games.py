"""Games in plain NumPy whose rewards are paid with noise, and stationary ones.

A game is a model and a function `pay(means, states, rng)`, which draws rewards around their means.
`omle` was tuned on those in `TUNED`, and never on those in `HELD_OUT`.
"""

import numpy as np

from mf_envs import MeanFieldModel


def ring_moves(size, slip):
    aims = np.arange(size)[:, None] + [-1, 0, 1]
    chances = {-1: slip, 0: 1 - 2 * slip, 1: slip}
    return sum(chance * np.eye(size)[(aims + shift) % size] for shift, chance in chances.items())


def ring(horizon=10, discount=1.0):
    """Twelve places whose worth, between 0 and 1, falls with their crowd."""
    worth = (1 + np.cos(np.arange(12) * np.pi / 6)) / 2

    def reward(h, mu):
        return np.outer(worth / (1 + 6 * mu), [0.95, 1, 0.95])

    return MeanFieldModel(horizon, np.full(12, 1 / 12), 3, ring_moves(12, 0.1), reward, discount=discount)


def random_graph(instance, horizon=8, discount=1.0):
    """Ten states in no order, with random moves and rewards, and a cost of crowding."""
    rng = np.random.default_rng(instance)
    moves, worth = rng.dirichlet(np.full(10, 0.15), (10, 3)), rng.random((10, 3))

    def reward(h, mu):
        return worth - 3 * mu[:, None]

    return MeanFieldModel(horizon, rng.dirichlet(np.ones(10)), 3, moves, reward, discount=discount)


def market(horizon=8, discount=1.0):
    """Firms restock by 0 to 2 units, at a price that rises with the total order."""
    stock, order = np.ogrid[:6, :3]
    held = np.minimum(stock + order, 5)
    moves = sum(chance * np.eye(6)[np.maximum(held - sold, 0)] for sold, chance in enumerate([0.3, 0.4, 0.3]))

    def reward(h, mu):
        price = 10 + 15 * mu.sum(axis=0) @ np.arange(3)
        return 40 * np.minimum(held, 2) ** 0.5 - price * order - 2 * stock

    return MeanFieldModel(horizon, np.eye(6)[0], 3, moves, reward, "state_action", discount=discount)


def town(horizon=10, discount=1.0):
    """Cabs on a 4×4 grid share each zone's fares, and pay for fuel."""
    cells = np.indices((4, 4)).reshape(2, -1).T
    aims = (cells[:, None] + [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]).clip(0, 3) @ [4, 1]
    moves = 0.85 * np.eye(16)[aims] + 0.15 * np.eye(16)[:, None]
    demand = np.random.default_rng(5).gamma(1.5, 0.04, 16)

    def reward(h, mu):
        return np.outer(demand / (demand + 0.03 + mu), [1, 0.9, 0.9, 0.9, 0.9])

    return MeanFieldModel(horizon, np.eye(16)[[0, 15]].mean(axis=0), 5, moves, reward, discount=discount)


def channels(horizon=6, discount=1.0):
    """Radios pick one of five channels. A packet gets through less often on a busy one."""
    quality = np.array([0.9, 0.75, 0.6, 0.5, 0.2])

    def reward(h, mu):
        return (quality * np.exp(-2.5 * mu))[:, None] * (0.85 + 0.15 * np.eye(5))

    return MeanFieldModel(
        horizon, np.full(5, 0.2), 5, np.tile(np.eye(5), (5, 1, 1)), reward, discount=discount
    )


def epidemic(horizon=12, discount=1.0):
    """The healthy may go out, stay near or stay in. The ill recover, and are immune for a while."""
    contact = np.array([1.0, 0.5, 0.1])

    def moves(h, mu):
        risk = (0.02 + 0.9 * mu[1]) * contact
        table = np.tile(np.array([[0, 0, 0], [0, 0.7, 0.3], [0.2, 0, 0.8]])[:, None], (1, 3, 1))
        table[0, :, 0], table[0, :, 1] = 1 - risk, risk
        return table

    rewards = -np.array([0, 1.0, 0])[:, None] - 0.45 * (1 - contact) ** 2
    return MeanFieldModel(horizon, [0.8, 0.2, 0], 3, moves, rewards, discount=discount)


def tide(horizon=12):
    """A line of nine places with a logarithmic cost of crowding, whose best place drifts with the step."""
    aims = (np.arange(9)[:, None] + [-1, 0, 1]).clip(0, 8)
    moves = 0.9 * np.eye(9)[aims] + 0.1 * np.eye(9)[:, None]

    def reward(h, mu):
        by_place = -np.abs(np.arange(9) - 2 - h / 3) - np.log(mu + 0.02)
        return 1e-3 * (by_place[:, None] - [0.2, 0, 0.2])

    return MeanFieldModel(horizon, np.full(9, 1 / 9), 3, moves, reward)


def parking(horizon=6, discount=1.0):
    """Drivers try one of seven car parks, in cents. A full one wastes time, and so does a change."""
    walks, sizes = np.array([2, 3, 3.5, 5, 6, 8, 9]), np.array([0.05, 0.1, 0.08, 0.2, 0.15, 0.3, 0.4])
    moves = 0.9 * np.eye(7)[None] + 0.1 * np.eye(7)[:, None]

    def reward(h, mu):
        return -30 * (walks + 4 * (mu / sizes) ** 1.5)[:, None] - 25 * (1 - np.eye(7))

    return MeanFieldModel(horizon, np.full(7, 1 / 7), 7, moves, reward, discount=discount)


def pasture(horizon=14, discount=1.0):
    """Herds walk along a valley of twenty meadows with two lush stretches, and share the grass."""
    places = np.arange(20)
    grass = 0.2 + np.exp(-((places - 5) ** 2) / 8) + 0.7 * np.exp(-((places - 14) ** 2) / 12)
    aims = (places[:, None] + [-1, 0, 1]).clip(0, 19)
    moves = 0.8 * np.eye(20)[aims] + 0.2 * np.eye(20)[:, None]

    def reward(h, mu):
        return np.outer(3 * grass / (1 + 15 * mu), [0.85, 1, 0.85])

    return MeanFieldModel(horizon, np.full(20, 0.05), 3, moves, reward, discount=discount)


def oligopoly(horizon=8, discount=1.0):
    """Firms with a cost that wanders choose an output of 0 to 3, at a price that falls with the mean."""
    costs, outputs = np.linspace(1, 4, 5)[:, None], np.arange(4)
    steps = sum(p * np.eye(5)[(np.arange(5) + k).clip(0, 4)] for k, p in ((-1, 0.2), (0, 0.6), (1, 0.2)))

    def reward(h, mu):
        return 1e4 * (outputs * (9 - 3 * mu.sum(axis=0) @ outputs - costs) - 0.5 * outputs**2)

    moves = steps[:, None].repeat(4, axis=1)
    return MeanFieldModel(horizon, np.full(5, 0.2), 4, moves, reward, "state_action", discount=discount)


def forums(horizon=9, discount=1.0):
    """Writers follow random links between fourteen forums. A post is read less often in a busy one."""
    rng = np.random.default_rng(7)
    links, readers = np.column_stack([np.arange(14), rng.integers(14, size=(14, 2))]), rng.beta(2, 2, 14)
    moves = 0.93 * np.eye(14)[links] + 0.07 / 14

    def reward(h, mu):
        return np.tile((readers / (1 + (9 * mu) ** 2))[:, None], 3)

    return MeanFieldModel(horizon, np.full(14, 1 / 14), 3, moves, reward, discount=discount)


def stairs(horizon=12, discount=1.0):
    """People leave by eight landings, each slower when it is crowded. Pushing on has a cost."""
    landings, effort = np.arange(8), np.array([0.1, 0.55, 0.95])

    def moves(h, mu):
        passes = (effort / (1 + 4 * mu[:, None]))[..., None]
        return passes * np.eye(8)[(landings + 1) % 8, None] + (1 - passes) * np.eye(8)[:, None]

    def reward(h, mu):
        return (0.25 * landings - 3 * mu)[:, None] - 0.4 * effort**2

    return MeanFieldModel(horizon, np.eye(8)[:3].mean(axis=0), 3, moves, reward, discount=discount)


def festival(horizon=10, discount=1.0):
    """Visitors on a 6×6 field like two stages, and dislike a crush."""
    cells = np.indices((6, 6)).reshape(2, -1).T
    aims = (cells[:, None] + [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]).clip(0, 5) @ [6, 1]
    distances = np.linalg.norm(cells[:, None] - [(1, 1), (4, 4)], axis=2).min(axis=1)

    def reward(h, mu):
        return (-0.4 * distances - 3 * np.sqrt(mu))[:, None] - 0.05 * (np.arange(5) > 0)

    moves = 0.9 * np.eye(36)[aims] + 0.1 * np.eye(36)[:, None]
    return MeanFieldModel(horizon, np.full(36, 1 / 36), 5, moves, reward, discount=discount)


def normal(deviation):
    return lambda means, states, rng: means + deviation * rng.standard_normal(means.shape)


def prize(size):
    return lambda means, states, rng: size * (rng.random(means.shape) < means / size)


def student(scale, freedom):
    return lambda means, states, rng: means + scale * rng.standard_t(freedom, means.shape)


def lognormal_factor(means, states, rng):
    return means * rng.lognormal(-0.5, 1, means.shape)


def by_state(means, states, rng):
    return means + 0.1 * 3.0 ** (states % 4) * rng.standard_normal(means.shape)


def pareto_costs(means, states, rng):
    return means - 0.5 * (1 + states % 2) * (rng.pareto(2.2, means.shape) - 1 / 1.2)


def exponential_factor(means, states, rng):
    return means * rng.exponential(1, means.shape)


def poisson(means, states, rng):
    return rng.poisson(means)


def exact(means, states, rng):
    return means


TUNED = {
    "Ring, normal": (ring, normal(1)),
    "Ring, 0 or 1": (ring, prize(1)),
    "Ring, 0 or 50": (ring, prize(50)),
    "Ring, Student's t(1.5)": (ring, student(0.3, 1.5)),
    "Random graph, noise by state": (lambda: random_graph(1000), by_state),
    "Market, lognormal factor": (market, lognormal_factor),
}
HELD_OUT = {
    "Town, 0 or 10": (town, prize(10)),
    "Town, lognormal factor": (town, lognormal_factor),
    "Channels, 0 or 1": (channels, prize(1)),
    "Epidemic, Student's t(2)": (epidemic, student(0.5, 2)),
    "Tide, normal": (tide, normal(2e-3)),
    "Random graph, Pareto costs": (lambda: random_graph(0), pareto_costs),
    "Parking, exponential factor": (parking, exponential_factor),
    "Pasture, Poisson": (pasture, poisson),
    "Oligopoly, normal": (oligopoly, normal(5e4)),
    "Forums, 0 or 5": (forums, prize(5)),
    "Stairs, noise by state": (stairs, by_state),
    "Festival, Student's t(3)": (festival, student(1, 3)),
}
STATIONARY = {
    "Ring, exact": (lambda: ring(None, 0.9), exact),
    "Random graph, normal": (lambda: random_graph(1, None, 0.8), normal(1)),
    "Market, exact": (lambda: market(None, 0.8), exact),
    "Town, 0 or 1": (lambda: town(None, 0.9), prize(1)),
    "Channels, exact": (lambda: channels(None, 0.7), exact),
    "Epidemic, exact": (lambda: epidemic(None, 0.85), exact),
}
STATIONARY_HELD_OUT = {
    "Parking, exponential factor": (lambda: parking(None, 0.8), exponential_factor),
    "Pasture, exact": (lambda: pasture(None, 0.95), exact),
    "Oligopoly, normal": (lambda: oligopoly(None, 0.9), normal(5e4)),
    "Forums, 0 or 1": (lambda: forums(None, 0.85), prize(1)),
    "Stairs, exact": (lambda: stairs(None, 0.9), exact),
    "Festival, normal": (lambda: festival(None, 0.9), normal(0.5)),
}
