"""The terms of the reward's regression: what a reward is likely to be made of.

A term is a feature times a profile. The feature changes with the density or with the step, or is
constant. The profile says how the term differs between states and actions.
"""

from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from mf_agents.mean_field.general_class import features
from mf_agents.mean_field.general_class.features import MASSES, MEANS, OWN_STATE, Curve, Statistic
from mf_agents.mean_field.general_class.samples import StackedSamples
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_envs.checks import Floats, Ints, Mask

Source = tuple[Statistic, Curve] | Literal["constant", "clock"]
# The mean rewards of the states (1, S, 1) and of their actions (1, S, A).
Levels = tuple[Floats, Floats]
BOUNDED: tuple[Curve, ...] = ("linear", "steep", "saturating")
SMOOTH: tuple[Curve, ...] = (*BOUNDED, "logarithm", "square")


class Profile(NamedTuple):
    """A sum of J coefficients times their scales. Both arrays broadcast to (regimes, S, A, J)."""

    numbers: Ints
    scales: Floats

    @classmethod
    def by(cls, groups: Ints, scales: Floats | float = 1.0) -> Self:
        """A coefficient for each group."""
        return cls(groups[..., None], np.asarray(scales)[..., None])

    @classmethod
    def shared(cls, scales: Floats | float = 1.0) -> Self:
        """One coefficient for all."""
        return cls.by(np.zeros((1, 1, 1), dtype=np.int64), scales)


class Term(NamedTuple):
    """It is kept always, on slight evidence, or on strong evidence, by how `likely` it is beforehand."""

    source: Source
    profile: Profile
    likely: Literal["certain", "expected", "possible"] = "possible"


class Terms:
    """Lists of terms. In each the likelier come first, since a large game has no room for all.

    Attributes:
        stays: (1, S, A) whether an action most often leaves the agent where it is.
    """

    def __init__(self, samples: StackedSamples, transitions: csr_array, settings: ModelSettings) -> None:
        self._samples, self._settings, self._ahead = samples, settings, features.destinations(transitions)
        shape = samples.layout.n_regimes, samples.n_states, samples.n_actions
        self._regimes, self._states, self._actions = np.indices(shape, sparse=True)
        self._by_state, self._by_action = Profile.by(self._states), Profile.by(self._actions)
        self._successors = features.likeliest_successors(transitions).reshape(shape[1:])
        self.stays = self._successors == self._states

    def fixed(self) -> list[Term]:
        """What a state and an action pay in themselves. That may be smooth from state to state."""
        smooth = _smooth_profiles(self._successors, self._settings)
        profiles = Profile.shared(), self._by_action, self._by_state, *smooth
        # A cost of moving that was taken for zero would send agents round in circles.
        moving = Term("constant", Profile.shared(self.stays - self.stays.mean()), "certain")
        return [moving, *(Term("constant", profile, "expected") for profile in profiles)]

    def plain(self, levels: Levels) -> list[Term]:
        """Congestion, which may be in proportion to the reward, and prices on a mean."""
        shared, by_state, by_pair = Profile.shared(), *map(Profile.shared, levels)
        states, actions = self._states.astype(np.float64), self._actions.astype(np.float64)
        trends = Profile.shared(states - states.mean()), Profile.shared(actions)
        return [
            *(Term((OWN_STATE, curve), shared, "expected") for curve in SMOOTH),
            *(Term((OWN_STATE, curve), by_state, "expected") for curve in BOUNDED),
            *(Term((mass, curve), shared) for mass in MASSES[1:] for curve in SMOOTH),
            *(Term((mass, curve), by_pair) for mass in MASSES[1:] for curve in BOUNDED),
            *(Term((mass, curve), shared) for mass in self._ahead for curve in ("linear", "logarithm")),
            *(Term((mean, "linear"), trend) for mean in MEANS for trend in trends),
        ]

    def drifts(self) -> list[Term]:
        """Smooth changes with the step."""
        return [Term("clock", profile) for profile in (Profile.shared(), self._by_action, self._by_state)]

    def flexible(self, levels: Levels, varies: Mask, is_exact: bool) -> list[Term]:
        """Curves of any shape, slopes that differ between rows, and linear functions of the whole density.

        Only the states (S,) whose reward `varies` get slopes of their own, which leaves room for more terms.
        Unless the reward nearly `is_exact`, a pair's level is too noisy to scale its state's congestion.
        """
        samples, (state, pair, action) = self._samples, MASSES
        states, scales = (varies.cumsum() - 1).clip(0)[self._states], varies.astype(np.float64)[self._states]
        by_state, by_action, by_regime = (
            Profile.by(states, scales),
            self._by_action,
            Profile.by(self._regimes),
        )
        by_pair = Profile.by(states * samples.n_actions + self._actions, scales)
        totals = features.totals(samples.observed, 1 / (1 + samples.distances), self._settings.reward_rank)
        curves: tuple[Curve, ...] = ("linear", "logarithm")
        return [
            *(Term((state, curve), Profile.shared(levels[1])) for curve in SMOOTH * is_exact),
            *(Term((mass, "steps"), Profile.shared()) for mass in MASSES),
            *(Term((mean, "linear"), profile) for profile in (by_action, by_state) for mean in MEANS),
            *(Term((mass, curve), by_regime) for mass in (state, self._ahead[1]) for curve in curves),
            *(Term((state, curve), by_state) for curve in (*curves, "saturating")),
            Term((state, "own steps"), by_state),
            Term((totals[0], "linear"), Profile.by(states, scales * levels[1])),
            *(Term((mass, "linear"), by_action) for mass in MASSES),
            Term((state, "logarithm"), by_action),
            *(Term((mean, "square"), profile) for profile in (by_action, by_state) for mean in MEANS),
            Term((action, "square"), by_action),
            *(Term((total, "linear"), by_action) for total in totals),
            *(Term((pair, curve), by_pair) for curve in ("linear", "square")),
            Term((totals[0], "linear"), by_state),
            *(Term((statistic, "linear"), by_pair) for statistic in (*MEANS, totals[0], totals[2])),
        ]


def _smooth_profiles(successors: Ints, settings: ModelSettings) -> list[Profile]:
    """Gaussian processes on the graph that joins each state to its actions' `successors` (S, A).

    Their covariances are heat kernels (Kondor and Lafferty, 2002), less the waves that these damp away.
    """
    joined = np.eye(len(successors))[successors].max(axis=1)
    joined = np.maximum(joined, joined.T)
    frequencies, waves = np.linalg.eigh(np.diag(joined.sum(axis=1)) - joined)
    slowest = np.flatnonzero(frequencies > 1e-9)[: settings.most_waves]
    amplitudes = np.exp(-np.outer(settings.smoothings, frequencies[slowest] / frequencies[slowest[:1]]))
    kept = [(waves[:, slowest] * sizes)[:, sizes > 0.01] for sizes in amplitudes]
    return [Profile(np.arange(one.shape[1]), one[None, :, None]) for one in kept if one.size]
