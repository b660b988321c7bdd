"""What the figures for a paper show."""

import io
from xml.etree import ElementTree

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import mf_agents
import mf_envs
from mf_agents import experiments
from mf_agents.experiments.reports.canvas import drawing
from mf_agents.experiments.reports.curves import Curve, Plot, draw_plots
from mf_agents.experiments.solutions import mean_field_model

TEXT_AS_TEXT = {"svg.fonttype": "none"}


def texts_in(figure):
    picture = io.StringIO()
    figure.savefig(picture, format="svg")
    return {node.text for node in ElementTree.fromstring(picture.getvalue()).iterfind(".//{*}text")}


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def curve(label, *means, x=(1, 2, 3)):
    return Curve(label, x, [means] * 3)


@pytest.mark.parametrize(
    "exact", [curve("exact", 1e-9, x=None), curve("exact", 0, x=None), curve("exact", 1, 1e-12, 1e-15)]
)
def test_an_exact_solver_does_not_flatten_the_others(exact):
    (axes,) = draw_plots([Plot("", "", "", [curve("learner", 1, 0.3, 0.1), exact])]).axes
    low, high = axes.get_ylim()
    assert 0.01 < low < 0.1 and 1 < high < 10
    assert [text.get_text() for text in axes.texts] == [f"below the axis: {exact.means[-1]:.2g}"]


@pytest.mark.filterwarnings("error")
def test_a_curve_of_one_point_lies_inside_its_axis():
    for x in (1, 300, 10**7):
        (axes,) = draw_plots([Plot("", "", "", [curve("once", 0.1, x=[x])])]).axes
        assert axes.get_xlim()[0] < x < axes.get_xlim()[1]


def test_a_better_learner_stays_on_the_axis_and_an_infinite_gap_is_named():
    curves = [curve("slow", 1, 0.5, 0.3), curve("fast", 0.1, 1e-3, 1e-5), curve("bad", np.inf, x=None)]
    (axes,) = draw_plots([Plot("", "", "", curves)]).axes
    assert axes.get_ylim()[0] < 1e-5 and [text.get_text() for text in axes.texts] == ["above the axis: inf"]


def test_a_series_has_one_colour_of_its_own_in_every_panel():
    # The panels rank 14 series in opposite orders, and show the best 10.
    plots = [
        Plot("", "", "", [Curve(str(n), [1], [[20 + sign * n]] * 3, f"given: {sign}") for n in range(14)])
        for sign in (1, -1)
    ]
    drawn = {
        (text.get_text().split()[0], matplotlib.colors.to_hex(line.get_color()))
        for legend in draw_plots(plots).legends
        for text, line in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }
    assert len(drawn) == len(dict(drawn)) == len(set(dict(drawn).values())) == 14


@pytest.mark.parametrize("style", [None, "default", ["ggplot", "classic"]])
def test_no_style_brings_back_type_3_fonts(style):
    with drawing(1, 1, style=style) as figure:
        figure.text(0, 0, "a")
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/CIDFontType2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()


def test_size_and_style_hold_until_saving_and_change_nothing_else(project):
    project.fill(lambda run: 1.0, agents=[{"name": "gerl", "label": r"math:$\beta_1$ of 5_0"}, "dqn"])
    before = dict(matplotlib.rcParams)
    figure = experiments.plot_curves("out", size=(3.3, 2.5), style=["ggplot", {"savefig.dpi": 100}])
    figure.savefig("small.png")
    assert isinstance(figure, Figure) and Image.open("small.png").size == (330, 250)
    assert matplotlib.colors.same_color(figure.axes[0].get_facecolor(), "#E5E5E5")
    assert legend_of(figure) == [r"$\beta_1$ of 5_0", "dqn"]
    assert dict(matplotlib.rcParams) == before


def test_scores_against_seconds_and_against_settings(project):
    project.fill(
        lambda run: run.settings.get("bonus", 5) * run.env_settings["horizon"],
        envs=[{"id": "BlockGame", "settings": {"noise": 0.1}, "grid": {"horizon": [3, 4]}}],
        agents=[{"name": "gerl", "label": "G", "grid": {"bonus": [1, 0.01, 0.1]}}, "dqn"],
        seeds=2,
    )
    timed = experiments.plot_curves("out", "seconds").axes[0].lines[0]
    assert timed.get_xydata().tolist() == [[1, 6], [2, 3]]

    by_bonus = experiments.plot_setting("out", "bonus")
    assert legend_of(by_bonus) == ["G", "dqn"] and by_bonus.axes[1].get_xscale() == "log"
    swept, level = by_bonus.axes[1].lines
    assert swept.get_xydata() == pytest.approx(np.array([[0.01, 0.04], [0.1, 0.4], [1, 4]]))
    assert list(level.get_ydata()) == [20, 20]

    (axes,) = experiments.plot_setting("out", "horizon").axes
    assert axes.get_title() == "BlockGame (noise=0.1)"
    assert axes.lines[-1].get_xydata().tolist() == [[3, 15], [4, 20]]

    assert (
        project.mfrl(
            "plot", "setting", "out", "bonus", "--env", "BlockGame (noise=0.1, horizon=3)", "--out", "a/b.svg"
        ).exit_code
        == 0
    )
    assert (project.path / "a/b.svg").read_text().startswith("<?xml")
    for command, cause in {
        "plot setting out bonsu": "Did you mean 'bonus'?",
        "plot curves out --x iterations": "did not record their iterations",
        "plot curves out --size 3": "width and a height",
        "report out --style gplot": "Did you mean 'ggplot'?",
    }.items():
        assert cause in project.mfrl(*command.split()).stderr


def test_planners_results_are_drawn_against_iterations(two_roads):
    result = mf_agents.solve(two_roads, "fictitious-play", iterations=20)
    (line,) = experiments.plot_curves({"FP": result}).axes[0].lines
    assert line.get_xydata()[-1] == pytest.approx([result.iterations, result.details["exploitability"]])


def test_a_policy_shows_names_and_leaves_out_illegal_actions(project):
    model = mean_field_model("scripted:charging", {})
    figure = experiments.plot_policy(model, None, style=TEXT_AS_TEXT)
    rows = {"empty, charge", "$half$, charge", "$half$, drive", "_full, drive"}
    assert {text for text in texts_in(figure) if ", " in text} == rows | {"State, action"}
    assert figure.axes[0].images[0].get_array()[:, 0].tolist() == [1, 0.5, 0.5, 1]
    crosses = experiments.plot_policy(model, None, steps=[1]).axes[0].lines[0]
    assert sorted(crosses.get_xydata().tolist()) == [[0, 1], [2, 0]]
    assert {"empty", "$half$", "_full"} <= texts_in(experiments.plot_flow(model, None, style=TEXT_AS_TEXT))


def test_the_flow_is_drawn_by_scenario(project):
    model = mean_field_model("scripted:charging", {"weather": True})
    table = model.table(None)
    table[model.histories.index((0, 1)), 1] = [0, 1]  # in the rain, nobody charges a half-full battery
    dry, wet = experiments.plot_flow(model, table, scenarios=[(0, 0, 0), (0, 1, 1)]).axes
    assert "shocks 0 1 1" in wet.get_title() and "probability 0.18" in wet.get_title()
    assert [list(axes.lines[0].get_ydata()) for axes in (dry, wet)] == [[0.25] * 3, [0.25, 0.25, 0.5]]
    assert len({axes.get_title() for axes in experiments.plot_flow(model, table).axes}) == 4
    with pytest.raises(ValueError, match="not a sequence of 3 shocks that can occur"):
        experiments.plot_flow(model, table, scenarios=[(1, 0, 0)])


def test_an_animation_has_a_frame_for_each_step(project):
    model = gym.make("mf/SIS-v0", horizon=4).unwrapped.model
    mf_envs.TabularPolicy(model.table(None)).save("uniform.npz")
    command = ("plot", "animation", "SIS", "uniform.npz", "--size", "2x2")
    assert project.mfrl(*command, "--env", "horizon=4").exit_code == 0
    assert Image.open("uniform-flow.gif").n_frames == 4
    assert "shape" in project.mfrl(*command).stderr


def test_a_policy_on_a_tree_too_large_to_list_can_be_animated(project):
    model = mean_field_model("Macroeconomy", {"horizon": 22, "size": 4, "n_actions": 2})
    assert not model.timeline.is_listed
    mf_envs.TabularPolicy(np.full((22, model.n_states, 2), 0.5)).save("even.npz")
    settings = ("-e", "horizon=22", "-e", "size=4", "-e", "n_actions=2")
    assert (
        project.mfrl("plot", "animation", "Macroeconomy", "even.npz", *settings, "--size", "2x2").exit_code
        == 0
    )
    assert Image.open("even-flow.gif").n_frames == 22


def test_a_model_may_draw_its_own_solution():
    class Drawn(mf_envs.MeanFieldModel):
        def draw(self, figure, policy):
            figure.subplots().plot(policy[0, 0])

    model = Drawn(1, [1.0], 2, np.ones((1, 2, 1)), [[0, 1]])
    figure = experiments.plot_solution(model, {"a": None, "b": [[[0, 1]]]})
    assert [list(axes.lines[0].get_ydata()) for axes in figure.axes] == [[0.5, 0.5], [0, 1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plot", ["plot_flow", "plot_policy", "plot_solution"])
@pytest.mark.parametrize("env", ["CrowdModelling2D", "NoisyBeachBar"])
def test_at_a_columns_width_panels_neither_overlap_nor_leave_the_figure(plot, env):
    figure = getattr(experiments, plot)(mean_field_model(env, {"horizon": 6}), None, size=(3.3, 2.5))
    figure.savefig(io.BytesIO(), format="png", dpi=figure.dpi)
    left, right = (axes.get_tightbbox() for axes in figure.axes)
    assert left.x0 >= -1 and left.x1 <= right.x0 and right.x1 <= figure.bbox.x1 + 1
