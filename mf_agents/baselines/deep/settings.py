"""The settings that all the Stable-Baselines3 baselines share, and their tuned values."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta
from stable_baselines3 import A2C, DQN, PPO, SAC
from torch import nn

from mf_agents.baselines.tabular import Growth, Recency
from mf_agents.core.messages.specs import GameSpec, MeanFieldSpec, Spec
from mf_agents.core.settings import NonNegative, Positive, PositiveCount, Share
from mf_agents.core.starts import Starts, checked_starts
from mf_envs import checks

Changes = dict[str, Any]  # to the fields of a `Recipe`
ALGORITHMS: dict[str, type] = {"dqn": DQN, "ppo": PPO, "a2c": A2C, "sac": SAC}

# Keywords of SB3's constructors that would have no effect here, with what to use in their place.
_NOT_OPTIONS = {
    "learning_rate": "learning_rate",
    "batch_size": "batch_size",
    "target_update_interval": "target_interval",
    "ent_coef": "entropy",
    "seed": "seed",
    **dict.fromkeys(("gradient_steps", "train_freq", "n_epochs"), "updates"),
    **dict.fromkeys(("n_steps", "learning_starts"), "round_episodes"),
    **dict.fromkeys(
        ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps"), "exploration"
    ),
    **dict.fromkeys(("buffer_size", "replay_buffer_class", "replay_buffer_kwargs"), "memory"),
    **dict.fromkeys(("policy", "env", "device", "use_sde", "tensorboard_log", "optimize_memory_usage"), ""),
}


@dataclass(frozen=True)
class BaselineSettings:
    """None stands for the tuned value, which depends on the algorithm and on the kind of env.

    Attributes:
        algorithm: "dqn", "ppo", "a2c", "sac", or one of those classes of SB3 or a subclass.
        hidden: The widths of the hidden layers.
        decoder: In a Markov game, what reads an observation before those layers: "conv" for a small
            convolutional network, or a torch module from (n, *shape) to (n, d), of which a copy is trained.
        learning_rate: Its first value. It falls linearly to zero over each round, or over `budget`.
        weight_decay: Adam's decoupled decay, by which a network forgets noise (not A2C).
        batch_size: The steps in a minibatch (not A2C).
        updates: The gradient steps after each request, or more if one pass over it takes more (not A2C).
        round_episodes: Round k gives a responder `round_episodes * k ** growth` episodes.
        growth: See `round_episodes`.
        round_requests: The requests that a round's episodes are divided into, with training after each.
        exploration: The first and the last ε of each round, or of `budget` (DQN and SAC).
        memory: Replay holds this many times the episodes of the present round (DQN and SAC).
        target_interval: The gradient steps between copies to the target network (DQN).
        entropy: The weight of the entropy bonus (not DQN).
        reads_crowd: Whether the networks read the density and the shock, and the answer is a `MasterPolicy`.
            By default they do with `starts`, and where the tree of shocks is too large for a table.
        starts: The first densities to train on: a function of a generator that returns one, or (n, S).
        probes: Where the networks read the crowd, the episodes that share one start and one path of shocks.
        options: Further keywords for the algorithm's constructor, such as `clip_range` or `policy_kwargs`.
    """

    algorithm: str | type | None = None
    hidden: tuple[PositiveCount, ...] | None = None
    decoder: str | nn.Module | None = None
    learning_rate: Positive | None = None
    weight_decay: NonNegative | None = None
    batch_size: Annotated[int, Meta(ge=2)] | None = None
    updates: PositiveCount | None = None
    round_episodes: Positive | None = None
    growth: Growth | None = None
    round_requests: PositiveCount | None = None
    exploration: tuple[Share, Share] | None = None
    memory: Positive | None = None
    target_interval: PositiveCount | None = None
    entropy: NonNegative | None = None
    reads_crowd: bool | None = None
    starts: Starts = None
    probes: Annotated[int, Meta(ge=2)] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.hidden:
            widest = max(self.hidden)
            checks.refuse_oversize("the hidden layers", len(self.hidden), widest, widest, limit=2**26)
        if self.decoder is not None and not isinstance(self.decoder, nn.Module):
            checks.one_of("decoder", self.decoder, ("conv",))
        if not isinstance(self.options, Mapping):
            raise ValueError(f"options must be a dict of SB3 keywords, got {self.options!r}")
        for name in self.options.keys() & _NOT_OPTIONS.keys():
            remedy = f": use {_NOT_OPTIONS[name]}=" if _NOT_OPTIONS[name] else ""
            raise ValueError(f"the baselines drive SB3 themselves, so {name!r} cannot be in options{remedy}")
        keywords = self.options.get("policy_kwargs", {})
        if "net_arch" in keywords:
            raise ValueError("give the layers as hidden=, not as net_arch in options")
        if self.weight_decay is not None and {"optimizer_class", "optimizer_kwargs"} & keywords.keys():
            raise ValueError("with your own optimiser keywords, give weight_decay among them")


@dataclass(frozen=True)
class FictitiousPlaySettings(BaselineSettings):
    """The settings of every baseline, and these.

    Attributes:
        recency: Response k has a weight in the average in proportion to `k ** recency`.
        anticipation: Responders train against the average as it would be after this many further
            rounds of the latest response. With 0 they train against the average itself.
    """

    recency: Recency | None = None
    anticipation: Annotated[float, Meta(ge=0, le=100)] | None = None


@dataclass(frozen=True)
class Recipe:
    """Settings with every value filled in."""

    algorithm: type = DQN
    hidden: Sequence[int] = (64,)
    decoder: str | nn.Module | None = None
    learning_rate: float = 0.01
    weight_decay: float = 0.5
    batch_size: int = 256
    updates: int = 32
    round_episodes: float = 3
    growth: float = 1.25
    round_requests: int = 1
    exploration: Sequence[float] = (0.9, 0.5)
    memory: float = 2
    target_interval: int = 4
    entropy: float = 0
    reads_crowd: bool = False
    starts: Starts = None
    probes: int = 16
    options: Mapping[str, Any] = field(default_factory=dict)
    recency: float = 1
    anticipation: float = 4
    budget_decay: float = 0.5  # in fictitious play, the share of the learning rate that a budget takes away
    cooling: float = 10_000  # SAC's temperature after n steps is `entropy` / √(1 + n / cooling)
    lead: float = 0
    temperature: float = 1
    alpha: float = 1
    # DQN's targets keep moving, and a plain ReLU that dies then leaves states merged for good.
    activation: type[nn.Module] = nn.LeakyReLU


# `python -m benchmarks.baseline_search` found these, and the defaults of `Recipe` that they change. Those
# for real actions and for reading the crowd come from a few runs on variants of benchmarks/deep_baselines.py.
_POLICY_GRADIENT = {"anticipation": 3, "options": {"gae_lambda": 0.5}}
_TUNED: dict[str, Changes] = {
    "dqn": {},
    "ppo": _POLICY_GRADIENT | {"round_episodes": 4, "round_requests": 2, "entropy": 0.3, "updates": 8},
    "a2c": _POLICY_GRADIENT | {"round_episodes": 8, "round_requests": 8, "entropy": 0.1},
    "sac": {
        "hidden": (64, 64),
        "activation": nn.SiLU,
        "learning_rate": 0.02,
        "weight_decay": 0.02,
        "batch_size": 512,
        "round_episodes": 20,
        "growth": 1,
        "updates": 100,
        "exploration": (0.3, 0.3),
        "entropy": 0.05,
        # Its responses are sharp, and where crowding costs much, a lag or a long step makes them swing.
        "memory": 1,
        "recency": 0.3,
        "anticipation": 0,
        "options": {"tau": 0.1},
    },
}
_IN_GAMES: dict[str, Changes] = {
    "dqn": {"hidden": (64, 64), "weight_decay": 0.2},
    "a2c": {"entropy": 0.3},
}
_IN_MEAN_FIELD: dict[str, Changes] = {
    "dqn": {"learning_rate": 0.02, "weight_decay": 0.1, "anticipation": 1.5}
}
_WITH_REAL_ACTIONS: dict[str, Changes] = {
    "ppo": {
        "hidden": (64, 64),
        "learning_rate": 0.003,
        "weight_decay": 0.01,
        "round_episodes": 20,
        "entropy": 0.01,
        "recency": 2,
        "anticipation": 1,
    },
    "a2c": {"entropy": 0.01},
}
_TWO_LAYERS = {"hidden": (64, 64), "learning_rate": 0.003, "growth": 1}
_READING_CROWD: dict[str, Changes] = {
    "dqn": _TWO_LAYERS | {"weight_decay": 0.02},
    "ppo": _TWO_LAYERS
    | {
        "weight_decay": 0.05,
        "round_episodes": 16,
        "updates": 16,
        "entropy": 0.05,
        "recency": 2,
        "anticipation": 1,
    },
}
_UNUSED = {
    "dqn": ("entropy",),
    "sac": ("target_interval",),
    "ppo": ("exploration", "memory", "target_interval"),
    "a2c": ("exploration", "memory", "target_interval", "batch_size", "updates", "weight_decay"),
}


def family_of(algorithm: object) -> str:
    """Which of `ALGORITHMS` an algorithm is, or derives from."""
    if isinstance(algorithm, str):
        return checks.one_of("algorithm", algorithm, ALGORITHMS)
    for name, base in ALGORITHMS.items():
        if isinstance(algorithm, type) and issubclass(algorithm, base):
            return name
    raise ValueError(f"algorithm must be SB3's DQN, PPO, A2C or SAC, or a subclass of one; got {algorithm!r}")


def plays_reals(spec: Spec, family: str) -> bool:
    """Whether the probe chooses in the whole `Box` of actions.

    DQN uses the grid. Under shocks so do PPO and A2C, since a table can tell the histories apart.
    """
    if isinstance(spec, GameSpec) or spec.mode == "control" or spec.action_bounds is None:
        return False
    return family == "sac" or (family != "dqn" and spec.shocks is None)


def reading_crowd(spec: Spec, settings: BaselineSettings) -> bool:
    """Whether the networks read the crowd, or an error if the settings cannot be kept on this env."""
    starts, wish = settings.starts, settings.reads_crowd
    is_needed = starts is not None or not (isinstance(spec, GameSpec) or spec.timeline.is_listed)
    if wish is False and is_needed:
        raise ValueError(
            "with starts=, or a tree of shocks too large to list, the policy must read the crowd"
        )
    if not (wish or is_needed):
        if settings.probes is not None:
            raise ValueError("probes applies only where the networks read the crowd")
        return False
    if isinstance(spec, GameSpec) or spec.layout is not None or spec.stationary or spec.mode == "control":
        raise ValueError(
            "reading the crowd, as starts= and a large tree of shocks require, needs one of our mean-field "
            'envs with a horizon, and not mode="control"'
        )
    if starts is not None and spec.n_agents:
        raise ValueError("N agents start from the model's density: learn from many starts in the probe env")
    checked_starts(starts, spec.n_states)
    return True


def recipe_of(
    settings: BaselineSettings, spec: Spec, default: str, changes: Callable[[str], Changes]
) -> Recipe:
    """The user's settings, over a learner's own `changes` for the algorithm, over the tuned values."""
    names = [part.name for part in dataclasses.fields(Recipe)]
    given = {name: value for name, value in vars(settings).items() if name in names and value is not None}
    algorithm = given.pop("algorithm", default)
    family = family_of(algorithm)
    for name in given.keys() & _UNUSED[family]:
        raise ValueError(f"{name} does not apply to {family.upper()}")
    of_kind = _IN_GAMES if isinstance(spec, GameSpec) else _IN_MEAN_FIELD
    if "decoder" in given and not isinstance(spec, GameSpec):
        raise ValueError("decoder applies only to the observations of a Markov game")
    chosen = algorithm if isinstance(algorithm, type) else ALGORITHMS[family]
    recipe = Recipe(chosen, options={"gamma": spec.discount})
    given["reads_crowd"] = reading_crowd(spec, settings)
    real = plays_reals(spec, family) and not given["reads_crowd"]
    if family == "sac" and not real:
        raise ValueError(
            "SAC needs one agent with a Box of actions, and cannot read the crowd as starts= or a large "
            "tree of shocks requires. Use ppo-fp or dqn-md, which choose among a grid's actions."
        )
    if (
        not real
        and isinstance(spec, MeanFieldSpec)
        and spec.action_bounds is not None
        and spec.action_values is None
    ):
        spec.require_table(family.upper())
    of_inputs = _WITH_REAL_ACTIONS if real else _READING_CROWD if given["reads_crowd"] else {}
    for layer in (_TUNED[family], of_kind.get(family, {}), changes(family), of_inputs.get(family, {}), given):
        options = {**recipe.options, **layer.get("options", {})}
        recipe = dataclasses.replace(dataclasses.replace(recipe, **layer), options=options)
    return recipe
