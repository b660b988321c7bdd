"""`check_agent`: the rules that comparisons, checkpoints and sweeps rely on, as a test."""

import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from mf_agents.core.agent import Agent
from mf_agents.core.learner import Learner, Result, Status
from mf_agents.core.making import make
from mf_agents.core.messages.axes import finite_bounds
from mf_agents.core.messages.replies import GameEpisodes
from mf_agents.core.messages.requests import GameRequest
from mf_agents.core.messages.specs import GameSpec, MeanFieldSpec, Spec
from mf_agents.core.registry import learner_class
from mf_agents.core.samplers.choosing import answer, sampler_for
from mf_agents.core.samplers.stepping import UNREPEATABLE
from mf_agents.core.samplers.wrappers import Env
from mf_agents.core.saving.checkpoints import load
from mf_agents.core.tools import process
from mf_envs import checks, storage
from mf_envs.mean_field.continuous.controls import RealActionPolicy
from mf_envs.policies import ActionDistribution, MasterPolicy, Policy, TabularPolicy, UniformPolicy
from mf_envs.storage.fingerprints import fingerprint

PROBE_EPISODES = 16


class ContractError(AssertionError):
    """An agent breaks a rule; the message says which, and what usually mends it."""


def check_agent(
    agent: str | type[Learner],
    env: Env,
    episodes: int = 101,
    seed: int = 0,
    horizon: int | None = None,
    *,
    given: str | None = None,
    mean_field: bool = False,
    discount: float | None = None,
    **settings: object,
) -> None:
    """Raise a `ContractError` unless the agent keeps the contract of `Learner` on this env.

    Args:
        agent: A built-in name, "module:Class", or a subclass of `Learner`.
        env: A small env, since the check makes seven runs on it.
        episodes: The length of each run. It should let the agent update its policy a few times.
        seed, horizon, given, mean_field, discount, settings: As `make` takes them.

    Example:
        >>> mf_agents.check_agent("q-md", gym.make("mf/SIS-v0", horizon=3))
    """
    kind = learner_class(agent, settings) if isinstance(agent, str) else agent
    if not (isinstance(kind, type) and issubclass(kind, Learner)):
        raise TypeError(f"check_agent takes an agent's name or a subclass of Learner, not {agent!r}")
    if "<locals>" in kind.__qualname__:
        raise ContractError("define the class at the top level of a module, where checkpoints can find it")
    if not dataclasses.is_dataclass(kind.Settings):
        raise ContractError("Settings must be a dataclass")
    episodes = checks.whole_number("episodes", episodes, 3)
    sampler = sampler_for(env, horizon, mean_field, discount)
    maker = partial(
        make, agent, seed=seed, horizon=horizon, given=given, mean_field=mean_field, discount=discount
    )
    trial = _Trial(maker, kind, env, sampler.spec, episodes, settings)
    if sampler.identity().startswith(UNREPEATABLE):
        raise ValueError(
            "check_agent compares seeded runs, but this env plays other episodes on the same seed. "
            "Draw its random numbers from the generator that reset(seed=...) seeds."
        )
    untouched = _global_generators()
    trial.before_any_data()
    expected = trial.whole_run()
    for name, state in _global_generators().items():
        if untouched.get(name, state) != state:
            raise ContractError(f"the learner used the global generator of {name}: draw from self.rng only")
    trial.same_seed(expected)
    trial.own_loop(expected)
    trial.checkpoints(expected)
    trial.split(expected, trial.budget)
    trial.split(trial.make(None).learn(episodes), None)


@dataclasses.dataclass
class _Trial:
    maker: Callable[..., Agent]
    kind: type[Learner]
    env: Env
    spec: Spec
    episodes: int
    settings: dict[str, object]

    def __post_init__(self) -> None:
        spec = self.spec
        self.budget = self.episodes * (spec.horizon if self.kind.unit == "queries" else 1)
        # Policies are compared, step by step, on these inputs.
        if isinstance(spec, GameSpec):
            self.action_counts = counts = spec.action_counts
            request = GameRequest(
                policy=UniformPolicy(counts),
                action_counts=counts,
                episodes=PROBE_EPISODES,
                horizon=spec.horizon,
                private=self.kind.private or spec.shared is None,
            )
            reply = answer(self.env, request)
            assert isinstance(reply, GameEpisodes)
            shape = (-1,) if request.private and spec.views else spec.observation_space.shape
            self.inputs = [
                reply.observations[:, h].reshape(PROBE_EPISODES, *shape) for h in range(spec.horizon)
            ]
        else:
            self.action_counts = (spec.n_actions,)
            n_rows = spec.timeline.n_nodes if spec.timeline.is_listed else spec.horizon
            self.inputs = [np.arange(spec.n_states)] * n_rows

    def make(self, budget: int | None, source: Spec | None = None) -> Agent:
        return self.maker(self.env if source is None else source, budget=budget, **self.settings)

    def before_any_data(self) -> None:
        agent = self.make(self.budget)
        with _rule("report() must give a valid answer before any data"):
            self._pure_report(agent)
        if not isinstance(agent.learner.given, str) or not agent.learner.given:
            raise ContractError("`given` must say in a few words what the learner knows in advance")

    def whole_run(self) -> Result:
        agent = self.make(self.budget)
        with _rule("a learner must run to its budget, where the last request may be shortened"):
            result = agent.learn()
        with _rule("report() must give a valid answer after learning"):
            self._pure_report(agent)
        return result

    def same_seed(self, expected: Result) -> None:
        with _rule("the same seed must give the same result: use self.rng, and keep nothing on the class"):
            self._same(self.make(self.budget).learn(), expected)

    def own_loop(self, expected: Result) -> None:
        with _rule("ask() and tell() from the spec alone must give the same result as learn()"):
            agent = self.make(self.budget, None if self.kind.privileged else self.spec)
            while (request := agent.ask()) is not None:
                agent.tell(answer(self.env, request))
            self._same(agent.result(), expected)

    def checkpoints(self, expected: Result) -> None:
        rule = "saving and loading must change nothing: keep all that changes in self.state"
        with _rule(rule), tempfile.TemporaryDirectory() as folder:
            agent, path = self.make(self.budget), Path(folder, "agent.npz")
            # After a request, within one, and at the end.
            for episodes, iterations in ((None, 1), (self.episodes // 3, None), (None, None)):
                agent.advance(episodes, iterations=iterations)
                agent.save(path)
                agent = load(path, self.env, **self.settings)
            self._same(agent.result(), expected)

    def split(self, expected: Result, budget: int | None) -> None:
        with _rule("two calls of learn() must equal one, also if a deep copy of the learner goes on"):
            agent = self.make(budget)
            agent.learn(self.episodes // 2)
            account, twin = agent.account, copy.deepcopy(agent.learner)
            agent = Agent(agent.name, twin, agent.sampler, agent.seed)
            agent.account = account
            self._same(agent.learn(self.episodes - self.episodes // 2), expected)

    def _pure_report(self, agent: Agent) -> None:
        learner = agent.learner
        before = storage.digest([learner.snapshot(), learner.rng])
        report = learner.report()
        if storage.digest([learner.snapshot(), learner.rng]) != before:
            raise ValueError("report() changed self.state or drew from self.rng")
        if not isinstance(report.status, Status):
            raise ValueError(f"status must be a Status, got {report.status!r}")
        for name in ("certificate", "estimate"):
            if getattr(report, name) is not None:
                checks.real_number(name, getattr(report, name))
        self._probabilities(report.policy)

    def _probabilities(self, policy: object) -> list[checks.Floats]:
        if not isinstance(policy, ActionDistribution):
            raise ValueError(f"the policy must be a Policy, such as a TabularPolicy; got {type(policy)}")
        steps = []
        if not isinstance(self.spec, GameSpec) and (played := _without_table(self.spec, policy)):
            return played
        if isinstance(policy, TabularPolicy) and not isinstance(self.spec, GameSpec):
            timeline = self.spec.timeline
            ignores_shocks = len(policy.table) == timeline.n_steps and timeline.is_listed
            policy = TabularPolicy(policy.table[timeline.steps] if ignores_shocks else policy.table)
        for h, inputs in enumerate(self.inputs):
            shape = (len(inputs), *self.action_counts)
            joint = checks.finite(f"the policy at step {h}", policy.probabilities(h, inputs), shape)
            steps.append(checks.distributions(f"the policy at step {h}", joint.reshape(len(inputs), -1)))
        return steps

    def _same(self, result: Result, expected: Result) -> None:
        for name in ("episodes", "queries", "iterations", "status", "certificate", "estimate"):
            if getattr(result, name) != getattr(expected, name):
                raise ValueError(f"{name} is {getattr(result, name)} in place of {getattr(expected, name)}")
        if not np.array_equal(self._probabilities(result.policy), self._probabilities(expected.policy)):
            raise ValueError("the policies differ")


def _without_table(spec: MeanFieldSpec, policy: object) -> list[checks.Floats]:
    """What a policy that reads more than a state's number does at each step, on some fixed inputs."""
    rng, timeline = np.random.default_rng(0), spec.timeline
    if isinstance(policy, MasterPolicy):
        densities = rng.dirichlet(np.ones(spec.n_states), PROBE_EPISODES)
        shocks = timeline.shocks[timeline.draw_paths(PROBE_EPISODES, rng)]
        return [policy.rules(h, densities, z if timeline.n_shocks else None) for h, z in enumerate(shocks)]
    states, steps = spec.observer.representatives, range(timeline.n_steps)
    if isinstance(policy, RealActionPolicy):
        return [policy.draw(h, states, rng, 0 if timeline.n_shocks else None) for h in steps]
    if spec.layout is None or spec.layout.plain or isinstance(policy, TabularPolicy):
        return []
    assert isinstance(policy, Policy)
    axes = spec.layout.axes
    low, high = finite_bounds(axes.bounds)
    points = rng.uniform(low, high, (100, len(low)))
    seen = spec.layout.observations(np.rint(points) if axes.whole else points)
    return [checks.finite(f"the policy at step {h}", policy.act(h, seen, rng)) for h in steps]


@contextmanager
def _rule(rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ContractError(f"{rule} ({type(error).__name__}: {error})") from error


def _global_generators() -> dict[str, str]:
    return {name: fingerprint(state) for name, state in process.states().items()}
