"""The settings of the GERL_MG2 agents: those of the default form, and those of the form as printed."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from msgspec import Meta

from mf_agents.core.settings import Count, NonNegative, PositiveCount
from mf_agents.core.torch_settings import usable_device
from mf_envs import checks

Small = Annotated[float, Meta(ge=1e-9)]
BatchSize = Annotated[int, Meta(ge=2)]


@dataclass(frozen=True)
class GerlSettings:
    """The settings of the default form.

    Attributes:
        concept: The equilibrium to learn: "nash", "cce" (coarse correlated) or "ce" (correlated).
        n_latent: The most latent states that a step may have. By default, what the env declares.
        decoder: "auto" (the simplest that predicts as well as any), "linear", "mlp", "conv" (a small
            convolutional network, for images), or a torch module from a batch of observations to
            `n_latent` logits. The module itself is never changed.
        hidden: The widths of the MLP's hidden layers.
        device: The torch device on which decoders are trained.
        bonus: The factor α of the exploration bonus; 0 turns it off.
        ridge: The λ of the ridge regressions that estimate the game.
        learning_rate: Adam's.
        gradient_steps: In one training of a decoder. By default they grow with the data.
        batch_size: The samples in one gradient step. By default they grow with the data.
        buffer_size: The transitions kept for each step; later ones enter the counts alone.
            By default about 128 MB in all, and between 2,048 and 131,072 a step.
    """

    concept: Literal["nash", "cce", "ce"] = "nash"
    n_latent: PositiveCount | None = None
    decoder: str | torch.nn.Module = "auto"
    hidden: Annotated[tuple[PositiveCount, ...], Meta(min_length=1)] = (64,)
    device: str | torch.device = "cpu"
    bonus: NonNegative = 1.0
    ridge: Small = 0.1
    learning_rate: Small = 0.01
    gradient_steps: PositiveCount | None = None
    batch_size: BatchSize | None = None
    buffer_size: Annotated[int, Meta(ge=64)] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.decoder, torch.nn.Module):
            checks.one_of("decoder (or pass a torch module)", self.decoder, ["auto", "linear", "mlp", "conv"])
        object.__setattr__(self, "device", usable_device(self.device))


@dataclass(frozen=True)
class PaperSettings(GerlSettings):
    """The settings with `literal=True`, whose defaults are the paper's Table 2. Here "auto" is "linear".

    Attributes:
        triples: The triples that each buffer gains per step and iteration.
    """

    bonus: NonNegative = 0.1
    ridge: Small = 1.0
    gradient_steps: PositiveCount = 256
    batch_size: BatchSize = 512
    triples: PositiveCount = 1


@dataclass(frozen=True)
class MinimaxSettings(PaperSettings):
    """Adds the settings of Algorithm 3.

    Attributes:
        rounds: Its iterations T.
        discriminator_width: The hidden layer of a discriminator.
    """

    rounds: Count = 10
    discriminator_width: PositiveCount = 256
