"""The class Φ of decoders that the settings ask for."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from mf_agents.core.messages.specs import GameSpec
from mf_agents.core.tools.torch_modules import CONVOLUTIONAL_FEATURES, TrainedModule, convolutional, is_image
from mf_agents.markov_games.decoders import Network
from mf_agents.markov_games.representation import training
from mf_agents.markov_games.settings import GerlSettings, PaperSettings, SharedSettings
from mf_agents.planning.games.counts import MAX_ENTRIES
from mf_envs import checks

# The most entries in all steps' dense counts under soft decoders: H · cells · joint actions · next cells.
MAX_SOFT_COUNTS = 2**25
LARGEST_NET = 128


@dataclass(frozen=True, eq=False)
class DecoderClass:
    """`shape` is that of an observation. `net_size` is the most cells of a soft decoder; 0 allows none."""

    settings: SharedSettings
    n_latent: int
    shape: tuple[int, ...]
    net_size: int

    def __post_init__(self) -> None:
        if isinstance(self.settings.decoder, torch.nn.Module):
            self._check(self.settings.decoder)
        elif self.kind == "conv" and not is_image(self.shape):
            raise ValueError(f'decoder="conv" needs images, but observations have shape {self.shape}')

    @property
    def device(self) -> str:
        return str(self.settings.device)

    @property
    def kind(self) -> str:
        return self.settings.decoder if isinstance(self.settings.decoder, str) else "module"

    @property
    def has_many_states(self) -> bool:
        return isinstance(self.settings, GerlSettings) and self.n_latent > self.settings.few_states

    @property
    def neural_kind(self) -> str:
        """The kind of network that is trained where simpler decoders do not do."""
        if self.kind != "auto":
            return self.kind
        return "conv" if is_image(self.shape) else "mlp"

    def untrained(self, kind: str, n_inputs: int, rng: np.random.Generator) -> Network:
        """A network of this kind before any training. A convolution draws from torch's generator."""
        module = self.settings.decoder
        if isinstance(module, torch.nn.Module):
            start = TrainedModule.of(module, module, self.shape, self.device)
            return Network((start,), np.eye(self.n_latent), np.zeros(self.n_latent))
        if kind == "conv":
            start = TrainedModule.of(None, convolutional(self.shape), self.shape, self.device)
            head = training.random_network([CONVOLUTIONAL_FEATURES, self.n_latent], rng)
            return Network((start,), head.weights, head.bias)
        hidden = self.settings.hidden if kind == "mlp" else ()
        return training.random_network([n_inputs, *hidden, self.n_latent], rng)

    def _check(self, module: torch.nn.Module) -> None:
        start = TrainedModule.of(module, module, self.shape, self.device)
        try:
            with training.isolated(np.random.default_rng(0), self.device):
                shape = start(np.zeros((2, *self.shape))).shape
        except RuntimeError as error:
            raise ValueError(
                f"decoder= fails on a batch of observations of shape {self.shape}: {error}"
            ) from error
        if shape != (2, self.n_latent):
            raise ValueError(
                f"decoder= must give n_latent = {self.n_latent} logits, but gave shape {shape[1:]}"
            )
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError("decoder= has no parameter to train")


def latent_states(settings: SharedSettings, declared: int | None) -> int:
    if (n_latent := settings.n_latent or declared) is None:
        raise ValueError("this env does not declare its number of latent states: pass n_latent=")
    return n_latent


def joint_class(spec: GameSpec, settings: SharedSettings) -> DecoderClass:
    """The decoders of the whole observation, or an error if their counts would be too large."""
    factors, n_actions = spec.n_players if spec.neighbourhoods else 1, math.prod(spec.action_counts)
    n_latent = latent_states(settings, spec.n_latent and spec.n_latent**factors)
    remedy = "Use fewer latent states or joint actions, or gerl-factored on a factored game."
    sizes = (spec.horizon, n_latent, n_actions)
    checks.refuse_oversize("the counts", *sizes, spec.n_players, remedy=remedy, limit=MAX_ENTRIES)
    if isinstance(settings, PaperSettings):
        checks.refuse_oversize("the printed form's counts", *sizes, n_latent, limit=MAX_SOFT_COUNTS)
    affordable = math.isqrt(MAX_SOFT_COUNTS // (8 * spec.horizon * n_actions))
    has_room = math.prod(sizes) * n_latent <= MAX_SOFT_COUNTS
    net_size = max(n_latent, min(LARGEST_NET, affordable)) if has_room else 0
    return DecoderClass(settings, n_latent, spec.observation_space.shape, net_size)
