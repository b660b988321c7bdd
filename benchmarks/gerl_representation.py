"""One step's representation update from nothing: the default beside Algorithm 3 with Table 2's settings."""

import time
from dataclasses import replace

import numpy as np

from benchmarks.harness import show
from mf_agents.markov_games.decoders import BlindDecoder
from mf_agents.markov_games.representation import fitting, literal, regression
from mf_agents.markov_games.representation.objectives import LeastSquares
from mf_agents.markov_games.representation.trainer import Trainer
from mf_agents.markov_games.settings import ModelFreeSettings
from mf_envs import UniformPolicy
from mf_envs.markov_games.catalogue.block import block_game
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.rollouts import play

SAMPLES = 10_000


def update(game: MarkovGame, as_printed: bool) -> tuple[float, float]:
    """CPU seconds, and the share of fresh observations that are decoded rightly up to a renaming."""
    rng = np.random.default_rng(0)
    observations, actions, rewards, _ = play(game, UniformPolicy(game.action_counts).act, SAMPLES, rng)
    inputs, following, groups = (
        observations[:, 0],
        observations[:, 1],
        game.joint_index(actions[:, 0], SAMPLES),
    )
    states = np.arange(30_000) % game.n_latent
    fresh = game.emit(0, states, rng)
    trainer = Trainer(
        ModelFreeSettings(literal=as_printed), LeastSquares, game.n_latent, inputs.shape[1:], 128
    )
    started = time.process_time()
    held_out = rng.random(SAMPLES) < (0 if as_printed else 0.25)
    samples = regression.samples_of(inputs, groups, rewards[:, 0], [following], held_out, rng)
    if as_printed:
        decode = literal.min_max_min(replace(samples, successors=following), None, trainer, rng)
    else:
        decode = fitting.update(BlindDecoder(), samples, trainer, rng).decoder.features
    seconds = time.process_time() - started
    confusion = np.zeros((game.n_latent, game.n_latent))
    np.add.at(confusion, (decode(fresh).argmax(axis=1), states), 1)
    return seconds, float(confusion.max(axis=1).sum() / len(states))


if __name__ == "__main__":
    update(block_game(instance=1000), as_printed=False)  # compiled kernels are loaded off the clock
    rows = []
    for label, game in (("plain", block_game()), ("8 distractors", block_game(distractors=8))):
        (fast, accuracy), (slow, printed_accuracy) = update(game, False), update(game, True)
        rows.append((label, fast, f"{accuracy:.2%}", slow, f"{printed_accuracy:.2%}", slow / fast, 50))
    header = ("game", "default s", "decoded", "literal s", "decoded", "ratio", "target")
    show(f"One step, {SAMPLES:,} samples", header, rows)
