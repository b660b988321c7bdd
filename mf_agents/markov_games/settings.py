"""The settings of the GERL_MG2 agents: those of the default form, and those of the form as printed."""

from dataclasses import dataclass

import torch

from mf_envs import checks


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

    concept: str = "nash"
    n_latent: int | None = None
    decoder: str | torch.nn.Module = "auto"
    hidden: tuple[int, ...] = (64,)
    device: str = "cpu"
    bonus: float = 1.0
    ridge: float = 0.1
    learning_rate: float = 0.01
    gradient_steps: int | None = None
    batch_size: int | None = None
    buffer_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("bonus", "ridge", "gradient_steps", "batch_size"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(type(self), name))
        checks.one_of("concept", self.concept, ["nash", "cce", "ce"])
        if not isinstance(self.decoder, torch.nn.Module):
            checks.one_of("decoder (or pass a torch module)", self.decoder, ["auto", "linear", "mlp", "conv"])
        if not isinstance(self.hidden, (list, tuple)) or not self.hidden:
            raise ValueError(f"hidden must list the width of at least one layer, got {self.hidden!r}")
        object.__setattr__(self, "hidden", tuple(checks.whole_number("hidden", n) for n in self.hidden))
        object.__setattr__(self, "device", _usable_device(self.device))
        for name, minimum in (("n_latent", 1), ("gradient_steps", 1), ("batch_size", 2), ("buffer_size", 64)):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), minimum)
        checks.real_number("bonus", self.bonus, 0)
        checks.real_number("ridge", self.ridge, 1e-9)
        checks.real_number("learning_rate", self.learning_rate, 1e-9)


@dataclass(frozen=True)
class PaperSettings(GerlSettings):
    """The settings with `literal=True`, whose defaults are the paper's Table 2. Here "auto" is "linear".

    Attributes:
        triples: The triples that each buffer gains per step and iteration.
    """

    bonus: float = 0.1
    ridge: float = 1.0
    gradient_steps: int = 256
    batch_size: int = 512
    triples: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("triples", self.triples)


@dataclass(frozen=True)
class MinimaxSettings(PaperSettings):
    """Adds the settings of Algorithm 3.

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


def _usable_device(device: str) -> str:
    try:
        torch.zeros(1, device=torch.device(device)).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None
    return str(torch.device(device))
