"""The tuning values of `auto`, and of each of its methods.

None depends on the units of the rewards: a step size is in units of 1 / `Scale.q_spread`. A *patience* is
how long a method may go on without halving the gap. *Newton's work* is what the interior-point method is
expected to cost on the game at hand.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class AscentSettings:
    """Mirror ascent with momentum. The defaults suit congestion games.

    Attributes:
        first_step: Each state's first step size.
        adaptation: The share by which a step size grows after a good move. It falls twice as fast.
        adaptation_half_life: The iterations after which that share has halved.
        momentum: The share of a good move that is carried on.
        momentum_after_overshoot: The most that is carried on of a move that went too far.
        momentum_ramp: That share builds up from 0, and is a half after this many iterations. A game that
            takes many iterations is ill-conditioned, and momentum is the cure.
        longest_move: Of a logit. A long one can empty a state, where rewards such as -log μ blow up.
        floor_share: The rarest actions together cost about this share of the gap, so they can return quickly.
    """

    first_step: float = 0.9
    adaptation: float = 0.06
    adaptation_half_life: float = 200
    momentum: float = 0.965
    momentum_after_overshoot: float = 0.96
    momentum_ramp: float = 55
    longest_move: float = 1.5
    floor_share: float = 0.08


@dataclass(frozen=True)
class ProjectionSettings:
    """Projected ascent.

    Attributes:
        first_step: The first step size.
        first_growth: Its factor after each move, until one has undone the last.
        growth: Its factor from then on.
        shrinkage: Its factor after a move that has undone the last.
    """

    first_step: float = 3.0
    first_growth: float = 1.3
    growth: float = 1.08
    shrinkage: float = 0.7


@dataclass(frozen=True)
class InteriorPointSettings:
    """The interior-point method.

    Attributes:
        most_smoothing: The largest share of the uniform policy that is mixed into the start.
        first_slack: The slack of a best action at the start, as a multiple of the gap of one step.
        to_boundary: The share of the way to the boundary that a step may go.
        negligible: With the matrix-free solver, a state below this share of the mean mass shortens no step.
        patience: The method has jammed once this many steps have not quartered the complementarity.
        short_step: A shorter step means that the equations are nearly singular, as they may be where the
            game is not monotone. A proximal term then damps the policy's change.
        long_step: After a longer one, the damping is eased.
        first_damping: The least weight of the proximal term after a short step.
        damping_growth: Its factor after a short step.
        damping_decay: Its factor after a long step.
        most_damping: The method has also jammed once the weight has reached this.
    """

    most_smoothing: float = 0.1
    first_slack: float = 10.0
    to_boundary: float = 0.95
    negligible: float = 0.1
    patience: int = 12
    short_step: float = 0.15
    long_step: float = 0.6
    first_damping: float = 3.0
    damping_growth: float = 5.0
    damping_decay: float = 0.5
    most_damping: float = 100.0


@dataclass(frozen=True)
class ActiveSetSettings:
    """Newton's method among the actions in use.

    Attributes:
        opening_step: The size of the one explicit step that picks the first actions.
        setback: A step is taken back if it multiplies the gap by this. The step size falls by this factor.
        shortest_step: No shorter step is taken back.
        growth: The step size's factor after a step that the projection has left nearly whole.
        most_undone: The share of such a step that the projection may have undone.
        longest_step: The largest step size.
    """

    opening_step: float = 0.3
    setback: float = 3.0
    shortest_step: float = 0.1
    growth: float = 1.6
    most_undone: float = 0.3
    longest_step: float = 1e7


@dataclass(frozen=True)
class PathSettings:
    """Which central paths are followed, and how. A *corner* is the width of a path's sharpest bends.

    Attributes:
        annealing_points: The points after which the first annealing path is given up.
        lengthening: Each new one gets more, by this factor.
        long_horizon: A horizon of this many steps is grown, if the transitions feel the density.
        points_per_step: The points of such a path, for each step of the horizon.
        annealing_period: There, one path in this many still anneals.
        concentration: Of the Dirichlet distribution from which a random prior comes.
        first_length: The arc length of the first step.
        most_progress: The most progress in one step.
        progress_weight: The weight of the progress in a step's length.
        growth: The factors of the step's length after 1, 2, … corrections.
        contraction: Each correction must be shorter than this share of the one before, or of the step.
        accuracy: The last correction may be this long,
        relative_accuracy: and this share of the step.
        crossing: In a step of fewer corners than this, the determinant alone decides the direction.
        short: A step that fails at this many corners sends the path back by one.
        shortest: Likewise during the careful steps.
        careful_steps: The steps after that which are more accurate. No more than that can be undone.
        care: The factor of their accuracy.
        drift: A transition's Jacobian serves until what it was measured at has changed by this share.
        first_temperature: Where annealing begins.
        last_temperature: Where a path ends.
        ramp: The progress over which a step joins a growing horizon.
        warm: Its temperature as it joins,
        cold: and the least until the last step has joined.
        coldest: A game's own temperature lowers that, by at most the square of this.
    """

    annealing_points: int = 160
    lengthening: float = 1.06
    long_horizon: int = 8
    points_per_step: int = 100
    annealing_period: int = 4
    concentration: float = 2.5
    first_length: float = 0.5
    most_progress: float = 2.0
    progress_weight: float = 0.03
    growth: tuple[float, ...] = (1.6, 1.15, 0.8, 0.6)
    contraction: float = 0.7
    accuracy: float = 0.1
    relative_accuracy: float = 0.15
    crossing: float = 0.05
    short: float = 0.03
    shortest: float = 1e-3
    careful_steps: int = 5
    care: float = 0.1
    drift: float = 2e-3
    first_temperature: float = 400.0
    last_temperature: float = 1e-13
    ramp: float = 3.0
    warm: float = 0.3
    cold: float = 2e-3
    coldest: float = 50


@dataclass(frozen=True)
class SubgameSettings:
    """Subgames of a few steps, which are solved in place of a long game.

    Attributes:
        window: The steps of a window, and the fewest of a shortened game.
        largest_transition: A subgame's transitions are dense, and one step's may have this many entries.
        concentrated: A window is solved anew if it holds this share of the gap.
        most_left: That goes on while each leaves at most this share of the gap.
        stretches: The shortened games in one turn.
        work: The work on a window or a shortened game, as a multiple of Newton's work.
    """

    window: int = 20
    largest_transition: int = 2**17
    concentrated: float = 0.15
    most_left: float = 0.9
    stretches: int = 4
    work: float = 5


@dataclass(frozen=True)
class MarketSettings:
    """The search for the aggregate that clears a stationary market.

    Attributes:
        fewest_entries: With a smaller policy, the other methods are done before it has been set up.
        most_trials: The aggregates that it tries,
        most_failures: and the mixtures that may fail to lower the gap.
        few_switches: Responses that differ in no more states are only a few steps of the supply apart.
    """

    fewest_entries: int = 1000
    most_trials: int = 80
    most_failures: int = 5
    few_switches: int = 4


@dataclass(frozen=True)
class RenewalSettings:
    """Stationary games in which a share of the population is drawn afresh at each step.

    Attributes:
        share: That share, as a multiple of 1 - discount.
        largest_transition: Their transitions are dense, and may have this many entries.
        accuracy: The tolerance of each such game, as a share of the real one's.
        smallest_flow: An action stays if it carries this many times the mass that the renewal moves.
        rarities: The multiples of the affordable rate of mistakes that are tried. Rarer ones disturb the
            density less, but a long chain of them may round to zero.
        most_failures: The method ends once so many games have not halved that mass.
    """

    share: float = 0.01
    largest_transition: int = 2**22
    accuracy: float = 0.003
    smallest_flow: float = 100
    rarities: tuple[float, ...] = (1, 0.01)
    most_failures: int = 4


@dataclass(frozen=True)
class AutoSettings:
    """How `auto` shares its effort among its methods. Patience is in passes, unless it says otherwise.

    Attributes:
        response_patience: Of pure best responses, for each halving of the gap that the first one made,
        most_halvings: up to this many.
        response_setback: They also end once one multiplies the gap by this.
        damped_until: Half steps to the best response are tried if the gap is above this share of the first.
        damped_patience: Their patience.
        damped_setback: They also end once one leaves more than this share of the gap.
        warm_ascent: The ascent starts from the best policy if its gap is below this share of the first.
        least_patience: Of a method in the later rounds.
        patience_per_step: Its patience for each step of the horizon, along which changes travel slowly.
        newton_steps: The steps that the interior-point method is expected to take.
        head_start: The share of Newton's work that the first-order methods get before it starts.
        most_patiences: The ascent is also too slow if it promises to take this many patiences.
        most_entries: With a larger policy, the arrays of Newton's method would outweigh all the rest.
        device_patience: Of the ascent on a GPU, where no other method takes over.
        projection_patience: The least that makes a turn of projected ascent worth while.
        round_growth: A round that has not halved the gap makes the next one longer by this factor.
        fruitless_rounds: The search ends after this many of those in a row.
        newton_again: The interior-point method runs again once the gap has fallen to this share.
        good_ascent: Subgames are left out of a round in which the ascent has cut its gap to this share.
        near_the_end: Below this share of the uniform gap, the active set follows each second-order method.
        active_set_patience: As a multiple of Newton's work.
        within_reach: Below this share of the uniform gap, one of many local attempts often ends at zero.
        restart_work: What restarts then get in a round, as a multiple of Newton's work.
        most_restarts: And how many they may be.
        path_work: What central paths get in a round, as a multiple of Newton's work.
        most_paths: And how many they may be.
        good_path: The active set follows a path that has cut the gap to this share.
        decisive_path: A path that has cut it to this share ends the round.
        ascent: The ascent where the transitions are fixed.
        switching_ascent: The ascent where agents switch back and forth: elsewhere, and in restarts.
    """

    response_patience: float = 1.5
    most_halvings: float = 10
    response_setback: float = 4
    damped_until: float = 0.01
    damped_patience: float = 2.5
    damped_setback: float = 0.8
    warm_ascent: float = 0.1
    least_patience: float = 20
    patience_per_step: float = 5
    newton_steps: float = 12
    head_start: float = 0.2
    most_patiences: float = 100
    most_entries: int = 2**22
    device_patience: float = 500
    projection_patience: float = 25
    round_growth: float = 1.4
    fruitless_rounds: int = 9
    newton_again: float = 0.25
    good_ascent: float = 0.03
    near_the_end: float = 0.01
    active_set_patience: float = 2
    within_reach: float = 2.5e-3
    restart_work: float = 12
    most_restarts: int = 120
    path_work: float = 50
    most_paths: int = 3
    good_path: float = 0.3
    decisive_path: float = 0.01
    ascent: AscentSettings = AscentSettings()
    switching_ascent: AscentSettings = AscentSettings(
        adaptation=0.07,
        adaptation_half_life=float("inf"),
        momentum=0.8,
        momentum_after_overshoot=0.0,
        longest_move=4.0,
    )
    projection: ProjectionSettings = ProjectionSettings()
    interior_point: InteriorPointSettings = InteriorPointSettings()
    active_set: ActiveSetSettings = ActiveSetSettings()
    paths: PathSettings = PathSettings()
    subgames: SubgameSettings = SubgameSettings()
    market: MarketSettings = MarketSettings()
    renewal: RenewalSettings = RenewalSettings()


DEFAULTS = AutoSettings()
