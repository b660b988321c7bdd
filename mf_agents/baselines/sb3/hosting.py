"""Running Stable-Baselines3's algorithms inside our loop, with their callbacks and logger."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from mf_agents.core.agent import Agent
from mf_agents.core.tools import process
from mf_agents.core.tools.torch_settings import plain_torch
from mf_envs.numerics import torch_globals


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seed the global generators, which SB3 draws from, and put them back after."""
    with (
        torch_globals.LOCK,
        process.seeded(seed),
        plain_torch(),
        torch_globals.default_dtype(torch.float32),
        torch.enable_grad(),
    ):
        yield


def log_request(models: Sequence[BaseAlgorithm], steps: int) -> None:
    """Write all that was recorded for a request to player 0's logger, the others' as "player_i/…"."""
    logger = models[0].logger
    for player, model in enumerate(models[1:], start=1):
        for key, value in model.logger.name_to_value.items():
            logger.record(f"player_{player}/{key}", value)
        model.logger.dump()
    logger.record("time/total_timesteps", steps, exclude="tensorboard")
    logger.dump(step=steps)


@contextmanager
def relayed(callback: BaseCallback, agent: Agent, model: BaseAlgorithm) -> Iterator[Callable[[Agent], bool]]:
    """A callback for `Agent.learn` that gives an SB3 callback one `on_step` for each step sampled.

    Meanwhile the model predicts and saves as the agent does. So `EvalCallback` scores the policy that the
    agent would return, and `CheckpointCallback` writes files that `mf_agents.load` opens.
    """
    horizon, budget = agent.spec.horizon, agent.learner.budget
    steps = agent.episodes * horizon

    def after_request(agent: Agent) -> bool:
        nonlocal steps
        callback.on_rollout_start()
        going_on = True
        while going_on and steps < agent.episodes * horizon:
            model.num_timesteps = steps = steps + 1
            callback.update_locals({"dones": np.array([steps % horizon == 0])})
            going_on = bool(callback.on_step())
        if going_on:
            callback.on_rollout_end()
        return going_on

    stand_ins = {
        "predict": agent.predict,
        "save": agent.save,
        "dump_logs": lambda: model.logger.dump(step=model.num_timesteps),
    }
    try:
        vars(model).update(stand_ins)
        model.num_timesteps = steps
        callback.init_callback(model)
        total = math.inf if budget is None else budget * horizon
        callback.on_training_start(
            {"self": model, "agent": agent, "total_timesteps": total, "infos": [{}]}, {}
        )
        yield after_request
        callback.on_training_end()
    finally:
        for name in stand_ins:
            vars(model).pop(name, None)
