"""How often `omle` and `bridge` certify, err and reject, and what that costs in samples.

Run as `python -m benchmarks.omle_guarantees [PART...]`. The parts are certify, continuous, screening,
small_errors, larger_game, cost, literal and bridge.
"""

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs
from benchmarks.harness import run_parts, show
from mf_envs.mean_field.catalogue.mfglib.sis import INFECTION_RATES, RECOVERY_RATES, SISClass
from mf_envs.mean_field.catalogue.paper.classes import crowd_averse_reward
from mf_envs.mean_field.classes.linear import TabularClass

DELTA = 0.05
LITERAL_BRIDGE = {"literal": True, "grid": 12, "alignment": 0.1}


def env_of(model, model_class):
    return gym.make("mf/MeanField-v0", mode="generative", model=model, model_class=model_class)


def low_rank(seed, n_models=256):
    return gym.make("mf/LowRank-v0", mode="generative", n_models=n_models, class_seed=seed, instance=seed)


def unstructured(seed, n_models=256):
    """Members with independent random tables for every step, state, action and corner of the simplex."""
    rng = np.random.default_rng(seed)
    family = TabularClass(
        3, np.full(3, 1 / 3), 2, rng.random((3, 1)) + 0.1 * rng.random((3, 2)), by_step=True
    )
    members = family.members(rng.dirichlet(np.ones(3), (n_models, *family.shape[:-1])))
    return env_of(members[rng.integers(n_models)], members)


def sis(seed):
    rng = np.random.default_rng(seed)
    rates = {"infection_rate": rng.choice(INFECTION_RATES), "recovery_rate": rng.choice(RECOVERY_RATES)}
    return gym.make("mf/SIS-v0", mode="generative", **rates)


def sis_off_grid(seed):
    epidemics = SISClass()
    return env_of(epidemics.model([0.81, 0.35 if seed % 2 else 0.25]), epidemics.grid())


def low_rank_off(seed):
    """A random row gives 0.2 of its mass, taken in proportion, to a random next state with room for it."""
    problem = low_rank(seed).unwrapped.problem
    model, rng = problem.model, np.random.default_rng(seed)
    state, action = rng.integers(model.n_states), rng.integers(model.n_actions)
    corners = np.array([model.transition(0, mu)[state, action] for mu in np.eye(model.n_states)])
    target = rng.choice(np.flatnonzero(corners.max(axis=0) < 0.8))

    def transition(h, mu):
        rows = model.transition(h, mu)
        row = rows[state, action]
        moved = row[target] + 0.2
        row *= (1 - moved) / (1 - row[target])
        row[target] = moved
        return rows

    return env_of(model.with_transition(transition), problem.model_class())


def harmful_error(seed, one_step, share, n_states=4, n_actions=3):
    """A class, and a truth that moves a tenth of one member's row to one next state, with epsilon.

    Errors are drawn until one puts the gap of that member's equilibrium above epsilon, which is `share`
    of the uniform policy's gap. So a run that misses the error is wrong.
    """
    rng, horizon = np.random.default_rng(seed), 6
    while True:
        family = TabularClass(
            horizon,
            np.full(n_states, 1 / n_states),
            n_actions,
            crowd_averse_reward(n_states, n_actions, rng),
            groups=2,
        )
        members = family.members(rng.dirichlet(np.full(n_states, 2 / n_states), (8, *family.shape[:-1])))
        model = members[0]
        epsilon, policy = share * mf_envs.exploitability(model, None), mf_agents.solve(model).policy
        for _ in range(100):
            state, action, target = rng.integers([n_states, n_actions, n_states])
            steps = [rng.integers(horizon)] if one_step else range(horizon)
            truth = tilted(model, steps, state, action, target)
            if mf_envs.exploitability(truth, policy) > epsilon:
                return env_of(truth, members), epsilon


def tilted(model, steps, state, action, target):
    def transition(h, mu):
        rows = model.transition(h, mu)
        if h in steps:
            rows[state, action] *= 0.9
            rows[state, action, target] += 0.1
        return rows

    return model.with_transition(transition)


def peaks(seed):
    """Each action leads to a bump at an unknown place on a ring. The likelihood has several maxima."""

    def build(places):
        rows = np.exp(4 * np.cos(2 * np.pi * (np.arange(12) - places[:, None]) / 12))
        rows = np.tile(rows / rows.sum(axis=1, keepdims=True), (12, 1, 1))
        return mf_envs.MeanFieldModel(3, np.full(12, 1 / 12), 3, rows, np.outer(np.arange(12) / 12, [1] * 3))

    truth = build(np.random.default_rng(seed).uniform(0, 12, 3))
    return env_of(truth, mf_envs.ParametricClass(build, [0] * 3, [12] * 3))


def tenth(env):
    return mf_envs.exploitability(env.unwrapped.model, None) / 10


def learn(name, env, seed, episodes=100_000, **settings):
    agent = mf_agents.make(name, env, seed, epsilon=tenth(env), delta=DELTA, **settings)
    return agent.learn(episodes=episodes)


def learning_samples(result):
    return result.details.get("learning_episodes", result.details.get("learning_queries"))


def certify():
    rows = []
    for build, seeds in ((low_rank, range(100)), (unstructured, range(100)), (sis, range(5))):
        for name in ("omle", "bridge"):
            outcomes = []
            for seed in seeds:
                env = build(seed)
                result = learn(name, env, seed)
                gap = mf_envs.exploitability(env.unwrapped.model, result.policy)
                wrong = result.certificate is not None and gap > result.certificate + 1e-9
                statuses = (result.status == "converged", wrong, result.status == "class_rejected")
                outcomes.append((*statuses, learning_samples(result), result.episodes + result.queries))
            medians = np.median(outcomes, axis=0)[3:].astype(int)
            rows.append((build.__name__, name, len(seeds), *np.sum(outcomes, axis=0)[:3], *medians))
    header = (
        "class",
        "agent",
        "runs",
        "certified",
        "wrong",
        "rejected",
        "to learn",
        "in all",
    )
    show("Outcomes and median samples, at a tenth of the uniform gap", header, rows)


def continuous(seeds=range(20)):
    builders = {
        name: lambda seed, name=name: gym.make(f"mf/{name}-v0", instance=seed, n_models=None)
        for name in ("LowRank", "LinearMixture", "Kernel", "GeneralizedLinear")
    }
    rows = []
    for name, build in (builders | {"bumps on a ring": peaks}).items():
        outcomes = []
        for seed in seeds:
            env = build(seed)
            result = learn("omle", env, seed, 20_000)
            ended = result.status == "estimated"
            wrong = ended and mf_envs.exploitability(env.unwrapped.model, result.policy) > tenth(env)
            outcomes.append((ended, wrong, result.status == "class_rejected", learning_samples(result)))
        rows.append((name, *np.sum(outcomes, axis=0)[:3], int(np.median(outcomes, axis=0)[3])))
    header = ("env", "estimated", "wrong", "rejected", "to learn")
    show(f"Runs of omle out of {len(seeds)} with a continuous class, up to 20,000 episodes", header, rows)


def screening():
    cases = {
        "SIS, recovery 0.05 off the grid": (sis_off_grid, range(10)),
        "LowRank, a row 0.2 off": (low_rank_off, range(100)),
    }
    rows = []
    for label, (build, seeds) in cases.items():
        for name in ("omle", "bridge"):
            results = [learn(name, build(seed), seed, episodes=1000) for seed in seeds]
            rejected = [
                result.episodes + result.queries for result in results if result.status == "class_rejected"
            ]
            certified = sum(result.certificate is not None for result in results)
            rows.append((label, name, len(seeds), len(rejected), certified, int(np.median(rejected or [0]))))
    header = ("case", "agent", "runs", "rejected", "certified", "median samples to reject")
    show("Runs within 1,000 episodes, or as many transitions in queries", header, rows)


def small_errors(seeds=range(60), **sizes):
    rows = []
    for one_step in (False, True):
        problems = [harmful_error(seed, one_step, 0.01, **sizes) for seed in seeds]
        for name, screening_only in (("omle", {"fit_episodes": 800}), ("bridge", {"fit_queries": 4200})):
            for label, settings in (("screening only", screening_only), ("default", {})):
                outcomes = []
                for seed, (env, epsilon) in zip(seeds, problems, strict=True):
                    result = mf_agents.make(name, env, seed, epsilon=epsilon, **settings).learn(200_000)
                    above = mf_envs.exploitability(env.unwrapped.model, result.policy) > epsilon
                    ends = (result.status == "converged" and above, result.status == "class_rejected")
                    outcomes.append((*ends, result.episodes + result.queries))
                counts, samples = np.sum(outcomes, axis=0)[:2], int(np.median(outcomes, axis=0)[2])
                rows.append(("one step" if one_step else "all steps", name, label, *counts, samples))
    header = ("error at", "agent", "test", "converged above epsilon", "rejected", "median samples")
    show(
        f"Runs out of {len(seeds)} with a harmful error of 0.1 in one row, {sizes or 'S=4, A=3'}",
        header,
        rows,
    )


def larger_game():
    """Too large for exact harms, so the test aims by its first-order bound."""
    small_errors(range(20), n_states=14, n_actions=4)


def cost(seeds=range(20)):
    rows = []
    for build in (low_rank, unstructured):
        for name in ("omle", "bridge"):
            row = [build.__name__, name]
            for share in (0.1, 0.01):
                samples = []
                for seed in seeds:
                    env = build(seed)
                    result = mf_agents.make(name, env, seed, epsilon=10 * share * tenth(env)).learn()
                    samples.append(result.details["fit_episodes" if name == "omle" else "fit_queries"])
                row += np.percentile(samples, [50, 90]).astype(int).tolist()
            rows.append(row)
    header = ("class", "agent", "10%: median", "90th percentile", "1%: median", "90th percentile")
    show("Samples of the test of fit on a right class, by epsilon's share of the uniform gap", header, rows)


def literal():
    rows = []
    for build, seeds in ((low_rank, range(25)), (unstructured, range(25)), (sis, range(3))):
        results = [
            [learn("omle", build(seed), seed, literal=form, fit_episodes=0) for seed in seeds]
            for form in (False, True)
        ]
        certified = [sum(result.status == "converged" for result in form) for form in results]
        default, printed = (np.median([result.episodes for result in form]) for form in results)
        rows.append(
            (
                build.__name__,
                f"{certified[0]} and {certified[1]} of {len(seeds)}",
                default,
                int(printed),
                default / printed,
            )
        )
    header = ("class", "certified", "default", "literal", "ratio")
    show("Median episodes of omle, with the test of fit off", header, rows)


def bridge(seeds=range(15)):
    rows = []
    for build in (low_rank, unstructured):
        medians = []
        for n_models in (16, 4096):
            results = [learn("bridge", build(seed, n_models), seed) for seed in seeds]
            medians.append(
                np.median([(result.queries, learning_samples(result)) for result in results], axis=0)
            )
        for part, label in enumerate(("default", "less the test of fit")):
            small, large = medians[0][part], medians[1][part]
            rows.append((build.__name__, label, int(small), int(large), large / small))
    header = ("class", "queries", "16 models", "4,096 models", "ratio")
    show(f"Median queries of bridge over {len(seeds)} seeds", header, rows)
    rows = []
    for build in (low_rank, unstructured):
        for n_models in (16, 256, 4096):
            envs = [build(seed, n_models) for seed in seeds]
            results = [
                learn("bridge", env, seed, None, **LITERAL_BRIDGE)
                for seed, env in zip(seeds, envs, strict=True)
            ]
            certified = sum(result.status == "converged" for result in results)
            rounds = max(result.details["rounds"] for result in results)
            queries = float(np.median([result.queries for result in results]))
            rows.append((build.__name__, n_models, certified, rounds, n_models.bit_length(), queries))
    header = ("class", "models", "certified", "most rounds", "limit", "median queries")
    show(f"The literal bridge over {len(seeds)} seeds, with {LITERAL_BRIDGE}", header, rows)


if __name__ == "__main__":
    run_parts(certify, continuous, screening, small_errors, larger_game, cost, literal, bridge)
