"""What a learner is told. All fields are public."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mf_agents.core.layouts import Array
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Reply(Storable, tag="reply"):
    """Arrays with one entry per episode, or per query point, along their first axis."""

    def __getitem__(self, episodes: slice | Ints) -> Self:
        return type(self)(**{name: array[episodes] for name, array in self._arrays().items()})

    def signed(self, identity: Callable[[], str]) -> Self:
        """Note which env gave it, for the agent's checkpoints. A learner is never shown this."""
        vars(self)["_identity"] = identity
        return self

    def source(self) -> str | None:
        """The identity of the env that gave it, or None if it was built by hand."""
        return vars(self).get("_identity", lambda: None)()

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The parts as one reply, with None for each optional array that says nothing."""
        arrays = [part._arrays() for part in parts]
        joined = arrays[0]
        if len(parts) > 1:
            joined = {name: np.concatenate([part[name] for part in arrays]) for name in joined}
        if "lengths" in joined and (joined["lengths"] == joined["actions"].shape[1]).all():
            del joined["lengths"]
        return cls(**{name: array for name, array in joined.items() if name not in _FLAGS or not array.all()})

    def _arrays(self) -> dict[str, Array]:
        arrays = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: array for name, array in arrays.items() if array is not None}


_FLAGS = ("masks", "probes", "acting")


@dataclass(frozen=True, eq=False)
class ProbeEpisodes(Reply, tag="probe-episodes"):
    """n episodes of single agents in a crowd. An optional array is None where it would say nothing.

    Attributes:
        states: (n, H + 1), or (n, H + 1, d) if states are continuous.
        actions: (n, H) those that were really played.
        rewards: (n, H), not discounted. The last includes any terminal reward.
        masks: (n, H, A) the actions that were allowed.
        nodes: (n, H) under common noise, the row of a policy's table that applied at each step.
        densities: (n, H + 1, S) the crowd's state densities, where the env shows them.
        lengths: (n,) the steps played, where episodes end early. After them the last state is
            repeated, with reward 0.
        probes: (n,) in an N-agent env, who played the request's `policy` and not its `population`.
    """

    states: Array
    actions: Ints
    rewards: Floats
    masks: Mask | None = None
    nodes: Ints | None = None
    densities: Floats | None = None
    lengths: Ints | None = None
    probes: Mask | None = None


@dataclass(frozen=True, eq=False)
class ControlEpisodes(Reply, tag="control-episodes"):
    """The control env's `observations` (n, H + 1, 1 + S), `actions` (n, H, S*A) and `rewards` (n, H)."""

    observations: Array
    actions: Floats
    rewards: Floats


@dataclass(frozen=True, eq=False)
class GameEpisodes(Reply, tag="game-episodes"):
    """n episodes of a Markov game. An optional array is None where it would say nothing.

    Attributes:
        observations: (n, H + 1, D), flattened. With `private=True`, the players' views side by side.
        actions: (n, H, M) those that were really played.
        rewards: (n, H, M).
        latents: (n, H + 1), only for a reference policy that is labelled as seeing them.
        masks: (n, H, A_1 + … + A_M) each player's allowed actions, side by side.
        lengths: (n,) the steps played, where episodes end early. After them the last observation is
            repeated, with action 0 and reward 0.
        acting: (n, H, M) who took part in each step. The others have action 0 and reward 0.
    """

    observations: Array
    actions: Ints
    rewards: Floats
    latents: Ints | None = None
    masks: Mask | None = None
    lengths: Ints | None = None
    acting: Mask | None = None


@dataclass(frozen=True, eq=False)
class QueryCounts(Reply, tag="query-counts"):
    """`counts` (k, S): how often each next state was drawn at each of the k points."""

    counts: Ints
