import gymnasium as gym
import numpy as np
import pytest

from mf_agents.experiments import plot_solution
from mf_envs import MeanFieldModel
from mf_envs.mean_field.catalogue.garnet import garnet
from mf_envs.mean_field.catalogue.mfglib.crowds import beach_bar, building_evacuation
from mf_envs.mean_field.catalogue.open_spiel import crowd_modelling_2d, predator_prey
from mf_envs.mean_field.rendering import WALL, density_image


def still_model(n_states, **layout):
    uniform = np.full(n_states, 1 / n_states)
    return MeanFieldModel(1, uniform, 1, np.eye(n_states)[:, None], np.zeros((n_states, 1)), **layout)


MODELS = {
    "one state": lambda: still_model(1),
    "no coordinates": garnet,
    "line": beach_bar,
    "walls": lambda: crowd_modelling_2d(preset="four_rooms", size=7),
    "floors": lambda: building_evacuation(n_floors=7, length=1, width=3),
    "populations": lambda: predator_prey(size=2),
    "types without coordinates": lambda: still_model(5, types=[2, 0, 2, 2, 0]),
    "types on one line": lambda: still_model(4, types=[0, 0, 1, 1], coordinates=[[0], [1], [0], [1]]),
    "four axes": lambda: still_model(16, coordinates=np.argwhere(np.ones((2, 2, 2, 2)))),
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_state_has_a_picture_of_its_own_and_of_one_size(kind):
    model = MODELS[kind]()
    images = np.array([density_image(model, density) for density in np.eye(model.n_states)])
    assert images.dtype == np.uint8 and images.shape[3] == 3
    assert images.shape[1] % 2 == images.shape[2] % 2 == 0
    assert len({image.tobytes() for image in images}) == model.n_states


def test_a_map_shows_mass_and_walls_in_their_places():
    image = density_image(crowd_modelling_2d(walls=["..", "#."]), [0, 1, 0])
    (empty, full), (wall, also_empty) = image[[80, 240]][:, [80, 240]].astype(int)
    assert tuple(wall) == WALL and (empty == also_empty).all()
    assert full.sum() > empty.sum() + 200


def test_a_bar_is_as_high_as_its_share():
    image = density_image(still_model(2), [0.25, 0.75])
    low, high = (image[:, [80, 240]].min(axis=2) < 200).sum(axis=0)
    assert high == 3 * low > 0


@pytest.mark.parametrize(
    "build",
    [
        lambda: beach_bar(size=50_000),
        lambda: crowd_modelling_2d(size=330, horizon=1),
        lambda: still_model(2, coordinates=[[0, 0], [10**8, 10**8]]),
    ],
)
def test_large_grids_give_small_pictures(build):
    model = build()
    assert max(density_image(model, model.initial).shape) < 400


@pytest.mark.parametrize("shape", [(200, 5), (2, 1000)])
def test_a_long_grid_is_no_thin_strip(shape):
    model = still_model(shape[0] * shape[1], coordinates=np.argwhere(np.ones(shape)))
    assert min(density_image(model, model.initial).shape[:2]) >= 160


@pytest.mark.parametrize(("name", "settings"), [("Aiyagari", {"size": 10}), ("Routing", {})])
def test_a_models_own_legend_covers_nothing_in_one_column(name, settings):
    figure = plot_solution(gym.make(f"mf/{name}-v0", **settings).unwrapped.model, None, size=(3.3, 2.5))
    figure.draw_without_rendering()
    (legend,) = (one.get_window_extent() for one in figure.subfigs[0].legends)
    assert legend.x0 >= 0 and legend.x1 <= figure.bbox.x1
    assert not any(legend.overlaps(axes.get_tightbbox()) for axes in figure.axes)
