"""The settings of the GERL_MG2 agents: those of the default form, and those of the form as printed."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from msgspec import Meta

from mf_agents.core.settings import Count, NonNegative, Positive, PositiveCount, Probability, Share
from mf_agents.core.tools.torch_settings import usable_device
from mf_agents.planning.games.estimated import PlanSettings
from mf_envs import checks

Small = Annotated[float, Meta(ge=1e-9)]
BatchSize = Annotated[int, Meta(ge=2)]


@dataclass(frozen=True)
class SharedSettings:
    """The settings of both forms.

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
        alarm_score: In standard errors, how sure a finding must be to make the status "stalled".
        alarm_share: How large it must be, as a share of the predictable variance or of the range of rewards.
        known_visits: The visits after which those tests take a state and action to be well estimated.
        misfit_score: In standard errors, what shows that a decoder misses something, or that another is
            enough better to give up counts for.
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
    alarm_score: Positive = 5.0
    alarm_share: Share = 0.05
    known_visits: PositiveCount = 25
    misfit_score: Positive = 3.0

    def __post_init__(self) -> None:
        if not isinstance(self.decoder, torch.nn.Module):
            checks.one_of("decoder (or pass a torch module)", self.decoder, ["auto", "linear", "mlp", "conv"])
        object.__setattr__(self, "device", usable_device(self.device))


@dataclass(frozen=True)
class GerlSettings(PlanSettings, SharedSettings):
    """Adds the tuning values of the default form, which seldom need changing.

    Attributes:
        growth: The factor by which the episodes grow between two trainings.
        exhaustive_period: One training in this many tries every kind of decoder.
        ample_visits: The episodes for each state and joint action after which, or with a full buffer, the
            search is taken to have had its chance.
        checked_visits: The samples for each state and joint action on which a settled decoder is checked.
        novelty: Between trainings, a decoder is fitted again when its buffer has gained this share of each
            visited state and action's count.
        novelty_if_complete: The same for a settled decoder that has all `n_latent` states.
        compared_samples: The observations of each step on which steps are found to look alike.
        held_out: The share of the buffer on which candidates are compared, and not trained.
        significance: In standard errors, the lead by which one candidate predicts better than another.
        samples_per_feature: The samples for each state and action that it takes to train or test a decoder.
        target_axes: The most principal components of the next observation that a decoder must predict.
        quick_axes: The same where nothing is trained, unless `n_latent` is larger.
        samples_per_axis: The samples that each of those components needs.
        separation: In standard deviations, the distance below which two classes are one cluster. Halves
            of one Gaussian lie 2.7 apart, and halves of a uniform density 3.5.
        few_states: The most states that k-means looks for. More are found by joining small pieces.
        pieces: The number of those pieces for each state.
        spare_states: As a share of `n_latent`, the further clusters that such a decoder may keep, since
            cutting a state in two costs some samples, but merging two is never made up.
        compactness: The distance, in their largest deviations, at which classes can hide no other clusters.
        product_axes: The principal components whose products a quadratic encoder takes. An observation of
            at most twice as many columns gets all products.
        samples_per_product: The samples that each feature of a quadratic encoder needs.
        trained_states: The most states whose boundaries are moved by gradient descent.
        affine_rate: The multiple of `learning_rate` for an affine map of whitened features.
        affine_steps: The fewest and the most gradient steps for it.
        affine_batch: Its smallest and its largest batch.
        network_samples: The samples below which "auto" trains no network.
        network_epochs: A network's passes over its samples.
        network_steps: The fewest and the most gradient steps for it.
        network_batch: Its batch.
        conv_rate: The multiple of `learning_rate` for the convolutional network.
    """

    growth: Annotated[float, Meta(gt=1)] = 1.5
    exhaustive_period: PositiveCount = 4
    ample_visits: PositiveCount = 600
    checked_visits: PositiveCount = 32
    novelty: NonNegative = 0.25
    novelty_if_complete: NonNegative = 1.0
    compared_samples: PositiveCount = 256

    held_out: Probability = 0.25
    significance: NonNegative = 2.0
    samples_per_feature: PositiveCount = 3
    target_axes: PositiveCount = 192
    quick_axes: PositiveCount = 16
    samples_per_axis: PositiveCount = 32

    separation: Positive = 5.0
    few_states: PositiveCount = 16
    pieces: PositiveCount = 3
    spare_states: NonNegative = 0.5
    compactness: Positive = 7.0
    product_axes: PositiveCount = 12
    samples_per_product: PositiveCount = 8

    trained_states: PositiveCount = 64
    affine_rate: Positive = 5.0
    affine_steps: tuple[PositiveCount, PositiveCount] = (40, 300)
    affine_batch: tuple[BatchSize, BatchSize] = (1024, 8192)
    network_samples: PositiveCount = 1500
    network_epochs: PositiveCount = 8
    network_steps: tuple[PositiveCount, PositiveCount] = (200, 2000)
    network_batch: BatchSize = 256
    conv_rate: Positive = 0.4


@dataclass(frozen=True)
class PaperSettings(SharedSettings):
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
