"""The one score that both families of model share."""

from typing import Any

from mf_envs import checks


def exploitability(model: Any, policy: Any, concept: str = "nash", **options: Any) -> float:
    """The most that one agent gains by deviating from `policy`, in a mean-field model or a Markov game.

    Markov games also take the concepts "cce" and "ce", and the options of `deviation_gains`.
    """
    # Each family is imported only by those who use it.
    if hasattr(model, "crowd"):
        from mf_envs.mean_field import evaluation

        checks.one_of("concept for a mean-field model", concept, ["nash"])
        return evaluation.exploitability(model, policy, **options)
    if not hasattr(model, "action_counts"):
        raise TypeError(
            f"expected a model or a game, such as env.unwrapped.model; got a {type(model).__name__}"
        )
    from mf_envs.markov_games.evaluation import exploitability

    return exploitability(model, policy, concept, **options)
