"""Equilibria of batches of normal-form games."""

from mf_agents.planning.stage_games.solving import solve_stage_games, stage_gaps

__all__ = ["solve_stage_games", "stage_gaps"]
