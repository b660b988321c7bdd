"""The tuning values of the general class."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSettings:
    """The priors and the thresholds of a `FittedModel`.

    Attributes:
        concentrations: Those that are tried for a row's Dirichlet prior. The first three also serve a
            row that is tied to no other.
        refinements: The rounds in which the priors' means and the rows' choices among them are fitted.
        fewest_for_shifts: A row with so many samples may be tied to those that showed the same shifts.
        widest_prior: A prior lends a row at most this many successors, so that rows stay sparse.
        smallest_probability: A successor that was never seen is dropped below this.
        slope_variances: Those that are tried for a slope in the density, relative to its probability and
            to its feature's spread.
        fewest_samples: A row with fewer gets no slopes.
        decisive_evidence: The log Bayes factor from which the game depends on the density.
        row_misfit: The z-score from which one row differs between stages.
        common_misfit: The same for all rows together, and for the actions of one state.
        model_samples: In the estimate of a batch's density, the model counts as this many of the batch's
            samples of a row.
        extrapolation: In a stationary game, slopes hold this far beyond the densities seen, over their range.
        stage_caution: When slopes are fitted, the variance between stages counts this many times. What sets
            a stage apart is shared by many rows, and a wrong slope hides some of it.
        most_cells, most_coefficients: The reward regression's size; the latter without and with misfit.
        most_states: In a larger game the regression leaves all fixed rewards to the table.
        smoothings: How fast a smooth reward's waves fall off, with their frequency over the slowest one's.
        most_waves, clock_waves: How many waves it has over the states, and over the steps.
        reward_rank: The principal components of the density that the reward may depend on.
        prior_iterations: Those that fit the regression's prior.
        term_charge: About the log evidence that a term must gain to stay, times the root of its size.
        expected_charge: The same for a term that most games have, whatever its size.
        certain_variance: The least prior variance of a term that always stays, over its sampling variance.
        least_effect: A statistic is named only if this share of the density's effect needs it.
        crowding_caution: The multiple of a state's sampling error that is added as a cost of crowding.
        table_charge: The log odds against each fine effect in the reward's table, and for each coarse one.
        misfit_samples: Cells whose errors are all misfit, and no noise, count as at most this many samples.
        outlier_shares: The shares of the cells that are tried as outliers, from the largest down.
        skew: The z-score from which outliers lean to one side, and so must count in full.
        largest_shift: The crowd's wandering may shift the rewards by this many of their sampling errors.
    """

    concentrations: tuple[float, ...] = (0.02, 0.7, 6, 50, 500, 2e4)
    refinements: int = 3
    fewest_for_shifts: float = 25
    widest_prior: int = 24
    smallest_probability: float = 1e-4
    slope_variances: tuple[float, ...] = (0.003, 0.03, 0.3)
    fewest_samples: float = 20
    decisive_evidence: float = 5.0
    row_misfit: float = 4.5
    common_misfit: float = 3.0
    model_samples: float = 200.0
    extrapolation: float = 0.25
    stage_caution: float = 30.0
    most_cells: int = 16_000
    most_coefficients: tuple[int, int] = (240, 340)
    most_states: int = 128
    most_waves: int = 16
    clock_waves: int = 4
    smoothings: tuple[float, ...] = (0.15, 0.6)
    reward_rank: int = 8
    prior_iterations: int = 9
    term_charge: float = 5.0
    expected_charge: float = 0.04
    certain_variance: float = 4.0
    least_effect: float = 0.002
    crowding_caution: float = 0.8
    table_charge: float = 2.0
    outlier_shares: tuple[float, ...] = (0.2, 0.05, 0.01, 0.002)
    misfit_samples: float = 1000
    skew: float = 2.5
    largest_shift: float = 4.0
