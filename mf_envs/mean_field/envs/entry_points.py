"""The functions that `gym.make`, `gym.make_vec` and `pettingzoo.make` call for every mean-field id."""

from typing import Any

from gymnasium.vector import AutoresetMode

from mf_envs import checks
from mf_envs.bases import render_modes
from mf_envs.bases.multi_agent import TurnByTurnEnv
from mf_envs.mean_field.envs.control import ControlEnv, ControlVectorEnv
from mf_envs.mean_field.envs.parallel import PopulationParallelEnv, RealParallelEnv
from mf_envs.mean_field.envs.probe import ProbeEnv, ProbeVectorEnv
from mf_envs.mean_field.envs.problems import build_problem
from mf_envs.mean_field.protocols import box_of

MODES = ("probe", "generative", "control")


@render_modes.draws_frames
def make_env(builder: str, **settings: Any) -> Any:
    return _make(ProbeEnv, ControlEnv, (), builder, **settings)


def make_vector_env(
    builder: str, num_envs: int, autoreset_mode: AutoresetMode | str = "NextStep", **settings: Any
) -> Any:
    envs = _make(ProbeVectorEnv, ControlVectorEnv, (num_envs,), builder, **settings)
    return envs.with_autoreset(autoreset_mode)


def make_parallel_env(
    builder: str,
    n_agents: int = 100,
    observe_population: bool = False,
    observation: str = "state",
    steps_left: bool = False,
    render_mode: str | None = None,
    **model_settings: Any,
) -> PopulationParallelEnv:
    problem = build_problem(builder, model_settings)
    kind = RealParallelEnv if box_of(problem.model) else PopulationParallelEnv
    return kind(problem, n_agents, observe_population, observation, steps_left, render_mode)


def make_aec_env(builder: str, steps_left: bool = True, **settings: Any) -> TurnByTurnEnv:
    # PettingZoo's checker of AEC envs objects to an observation of zeros, as (step 0, state 0) is.
    return TurnByTurnEnv(make_parallel_env(builder, steps_left=steps_left, **settings))


def _make(
    probe: Any,
    control: Any,
    copies: tuple[int, ...],
    builder: str,
    /,
    mode: str = "probe",
    observe_population: bool = False,
    observation: str = "state",
    render_mode: str | None = None,
    **model_settings: Any,
) -> Any:
    checks.one_of("mode", mode, MODES)
    problem = build_problem(builder, model_settings)
    if mode != "control":
        return probe(problem, *copies, mode, observe_population, observation, render_mode)
    if observation != "state":
        raise ValueError('mode="control" observes the density, so observation= does not apply')
    return control(problem, *copies, render_mode)
