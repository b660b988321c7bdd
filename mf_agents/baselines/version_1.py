"""Opening the baselines' files of format version 1."""

from typing import TYPE_CHECKING

from mf_agents.baselines.features import ObservationFeatures, StateFeatures
from mf_agents.baselines.networks import ActionNetwork, GaussianActor, NetworkPolicy
from mf_agents.baselines.trajectories import RewardMoments, Trajectories
from mf_agents.planning.averaging import OccupancyAverage
from mf_envs.policies import Policy
from mf_envs.version_1 import Record

if TYPE_CHECKING:
    from mf_agents.core.agent import Agent


def _sb3_policy(**fields: object) -> Policy:
    from mf_agents.baselines.wrapping import SB3Policy  # other policies open without loading torch

    return SB3Policy(**fields)  # type: ignore[arg-type]


CLASSES = {
    "Network": ActionNetwork,
    "NetworkPolicy": NetworkPolicy,
    "GaussianActor": GaussianActor,
    "SB3Policy": _sb3_policy,
    "StateFeatures": StateFeatures,
    "ObservationFeatures": ObservationFeatures,
    "Experience": Trajectories,
    "RewardUnits": RewardMoments,
    "OccupancyAverage": OccupancyAverage,
}


def restore(agent: "Agent", old: Record) -> None:
    from mf_agents.baselines.responder import Memory
    from mf_agents.baselines.rounds import Progress

    progress = Progress(old.round, old.turn, old.request, old.episodes)
    match old.answer:
        case Record(class_name="Averages"):
            progress.averages, progress.anticipated = old.answer.present, old.answer.anticipated
        case Record(class_name="Trace"):
            progress.best = old.answer.policy, old.answer.value
    snapshots = [
        {
            "parameters": training.parameters,
            "counters": training.counters,
            "memory": Memory(
                training.features, training.units, training.replay, training.counters["_n_updates"]
            ),
        }
        for training in old.trainings
    ]
    agent.learner.restore((progress, snapshots))
