"""Every id under the namespace mf/, and the catalogue function that builds its model."""

import gymnasium
import pettingzoo

_FIELD = "mf_envs.mean_field"
_GAMES = "mf_envs.markov_games"

MEAN_FIELD = {
    "mf/MeanField-v0": f"{_FIELD}.problems:user_problem",
    "mf/SIS-v0": f"{_FIELD}.catalogue.sis:sis",
    "mf/LeftRight-v0": f"{_FIELD}.catalogue.left_right:left_right",
    "mf/RockPaperScissors-v0": f"{_FIELD}.catalogue.rock_paper_scissors:rock_paper_scissors",
    "mf/BeachBar-v0": f"{_FIELD}.catalogue.beach_bar:beach_bar",
    "mf/TreasureHunting-v0": f"{_FIELD}.catalogue.treasure_hunting:treasure_hunting",
    "mf/EquilibriumPrice-v0": f"{_FIELD}.catalogue.equilibrium_price:equilibrium_price",
    "mf/LinearQuadratic-v0": f"{_FIELD}.catalogue.linear_quadratic:linear_quadratic",
    "mf/RandomLinear-v0": f"{_FIELD}.catalogue.random_linear:random_linear",
    "mf/CrowdMotion-v0": f"{_FIELD}.catalogue.crowd_motion:crowd_motion",
    "mf/BuildingEvacuation-v0": f"{_FIELD}.catalogue.building_evacuation:building_evacuation",
    "mf/CrowdModelling-v0": f"{_FIELD}.catalogue.crowd_modelling:crowd_modelling",
    "mf/CrowdModelling2D-v0": f"{_FIELD}.catalogue.crowd_modelling:crowd_modelling_2d",
    "mf/PeriodicAversion-v0": f"{_FIELD}.catalogue.periodic_aversion:periodic_aversion",
    "mf/Garnet-v0": f"{_FIELD}.catalogue.garnet:garnet",
    "mf/PredatorPrey-v0": f"{_FIELD}.catalogue.predator_prey:predator_prey",
    "mf/NoisyLinearQuadratic-v0": f"{_FIELD}.catalogue.noisy_linear_quadratic:noisy_linear_quadratic",
    "mf/NoisyBeachBar-v0": f"{_FIELD}.catalogue.noisy_beach_bar:noisy_beach_bar",
    "mf/NoInteraction-v0": f"{_FIELD}.catalogue.stationary_lines:no_interaction",
    "mf/LasryLions-v0": f"{_FIELD}.catalogue.stationary_lines:lasry_lions",
    "mf/TwoBars-v0": f"{_FIELD}.catalogue.stationary_lines:two_bars",
    "mf/Contraction-v0": f"{_FIELD}.catalogue.stationary_choices:contraction",
    "mf/StationaryRockPaperScissors-v0": f"{_FIELD}.catalogue.stationary_choices:rock_paper_scissors",
    "mf/StationarySIS-v0": f"{_FIELD}.catalogue.stationary_choices:stationary_sis",
    "mf/StationaryFourRooms-v0": f"{_FIELD}.catalogue.stationary_grids:stationary_four_rooms",
    "mf/KineticCongestion-v0": f"{_FIELD}.catalogue.stationary_grids:kinetic_congestion",
    "mf/StationaryGarnet-v0": f"{_FIELD}.catalogue.stationary_garnet:stationary_garnet",
    "mf/Aiyagari-v0": f"{_FIELD}.catalogue.aiyagari:aiyagari",
    "mf/GraphonSIS-v0": f"{_FIELD}.catalogue.graphons:graphon_sis",
    "mf/GraphonInvestment-v0": f"{_FIELD}.catalogue.graphons:graphon_investment",
    "mf/Braess-v0": f"{_FIELD}.catalogue.routing:braess",
    "mf/Routing-v0": f"{_FIELD}.catalogue.routing:routing",
    "mf/LowRank-v0": f"{_FIELD}.catalogue.low_rank:low_rank",
    "mf/LinearMixture-v0": f"{_FIELD}.catalogue.linear_mixture:linear_mixture",
    "mf/Kernel-v0": f"{_FIELD}.catalogue.kernel:kernel",
    "mf/GeneralizedLinear-v0": f"{_FIELD}.catalogue.generalized_linear:generalized_linear",
    "mf/Swarm-v0": f"{_FIELD}.catalogue.swarm:swarm",
    "mf/HardControl-v0": f"{_FIELD}.catalogue.hard_control:hard_control",
    "mf/Separation-v0": f"{_FIELD}.catalogue.hard_control:separation",
}

MARKOV_GAMES = {
    "mf/MarkovGame-v0": f"{_GAMES}.entry_points:user_game",
    "mf/BlockGame-v0": f"{_GAMES}.catalogue.block:block_game",
    "mf/LockGame-v0": f"{_GAMES}.catalogue.lock:lock_game",
    "mf/LowRankGame-v0": f"{_GAMES}.catalogue.low_rank:low_rank_game",
    "mf/PursuitGame-v0": f"{_GAMES}.catalogue.pursuit:pursuit_game",
    "mf/FactoredGame-v0": f"{_GAMES}.catalogue.factored:factored_game",
}


def register() -> None:
    for family, builders in ((_FIELD, MEAN_FIELD), (_GAMES, MARKOV_GAMES)):
        entry_points = f"{family}.entry_points"
        for env_id, builder in builders.items():
            # The envs check order and actions themselves, so Gymnasium's wrappers would only cost time.
            gymnasium.register(
                env_id,
                entry_point=f"{entry_points}:make_env",
                vector_entry_point=f"{entry_points}:make_vector_env",
                kwargs={"builder": builder},
                order_enforce=False,
                disable_env_checker=True,
            )
            for kind in ("parallel", "aec"):
                pettingzoo.register(
                    kind, env_id, f"{entry_points}:make_{kind}_env", kwargs={"builder": builder}
                )
