"""The settings of the three GERL_MG2 agents."""

from dataclasses import dataclass

import torch

from mf_envs import checks


@dataclass(frozen=True)
class GerlSettings:
    """A setting left at None takes the first value in brackets, or with `literal` the second (Table 2).

    Attributes:
        concept: The equilibrium to learn: "nash", "cce" or "ce".
        n_latent: The most latent states that a step may have. By default, what the env declares.
        decoder: "linear" (softmax of an affine map), "mlp", "auto" (linear, and an MLP at the steps
            where that misses something), or a torch module from a batch of observations to
            `n_latent` logits. The module itself is never changed.
        hidden: The widths of the MLP's hidden layers.
        device: The torch device on which decoders are trained.
        bonus: The factor α of the exploration bonus; 0 turns it off. [1, 0.1]
        ridge: The planner's λ. [0.1, 1]
        learning_rate: Adam's, for decoders and discriminators. [0.01, 0.01]
        gradient_steps: In one update of a decoder. [40 if linear and otherwise up to 600, 256]
        batch_size: The samples in one gradient step. [1024, 512]
        buffer_size: The transitions kept for each step; later ones enter the counts alone.
            By default 128 MB in all, and between 2,048 and 131,072 a step.
        literal: Run the algorithm as printed.
        triples: With `literal`, the triples that each buffer gains per step and iteration.
    """

    concept: str = "nash"
    n_latent: int | None = None
    decoder: str | torch.nn.Module = "auto"
    hidden: tuple[int, ...] = (64,)
    device: str = "cpu"
    bonus: float | None = None
    ridge: float | None = None
    learning_rate: float = 0.01
    gradient_steps: int | None = None
    batch_size: int | None = None
    buffer_size: int | None = None
    literal: bool = False
    triples: int = 1

    def __post_init__(self) -> None:
        checks.one_of("concept", self.concept, ["nash", "cce", "ce"])
        if not isinstance(self.decoder, torch.nn.Module):
            checks.one_of("decoder (or pass a torch module)", self.decoder, ["auto", "linear", "mlp"])
        if not isinstance(self.hidden, (list, tuple)) or not self.hidden:
            raise ValueError(f"hidden must list the width of at least one layer, got {self.hidden!r}")
        object.__setattr__(self, "hidden", tuple(checks.whole_number("hidden", n) for n in self.hidden))
        object.__setattr__(self, "device", _usable_device(self.device))
        for name, minimum in (("n_latent", 1), ("gradient_steps", 1), ("batch_size", 2), ("buffer_size", 64)):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), minimum)
        if self.bonus is not None:
            checks.real_number("bonus", self.bonus, 0)
        if self.ridge is not None:
            checks.real_number("ridge", self.ridge, 1e-9)
        checks.real_number("learning_rate", self.learning_rate, 1e-9)
        if not isinstance(self.literal, bool):
            raise ValueError(f"literal must be True or False, got {self.literal!r}")
        checks.whole_number("triples", self.triples)
        self._only_if_literal("triples")

    def _only_if_literal(self, *names: str) -> None:
        for name in names:
            if not self.literal and getattr(self, name) != getattr(type(self), name):
                raise ValueError(f"{name} applies only with literal=True")


@dataclass(frozen=True)
class ModelFreeSettings(GerlSettings):
    """Adds the settings of Algorithm 3, which `literal=True` runs.

    Attributes:
        rounds: Its iterations T.
        discriminator_width: The hidden layer of a discriminator.
    """

    rounds: int = 10
    discriminator_width: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("rounds", self.rounds, 0)
        checks.whole_number("discriminator_width", self.discriminator_width)
        self._only_if_literal("rounds", "discriminator_width")


def _usable_device(device: str) -> str:
    try:
        torch.zeros(1, device=torch.device(device)).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None
    return str(torch.device(device))
