import pytest

from mf_agents.core.registry import AGENTS
from mf_agents.experiments.listing import describe
from mf_agents.experiments.names import BUILDERS


def test_list_shows_defaults_and_meanings(project):
    (project.path / "mine.py").write_text(
        'def game(size, low=0.5, high=2):\n    """A game.\n\n    Args:\n        size: How many\n'
        '            states.\n        low, high: The prices.\n    """\n'
    )
    assert project.mfrl("list", "mine:game").stdout.splitlines() == [
        *("mine:game: A game.", "", "Settings, for --env:"),
        *("  size (required)", "      How many states."),
        *("  low = 0.5", "      The prices.", "  high = 2", "      The prices."),
    ]
    assert "infection_rate = 0.81" in project.mfrl("list", "sis").stdout
    assert "Did you mean 'omle'?" in project.mfrl("list", "olme").stderr


@pytest.mark.parametrize("name", [*AGENTS, *BUILDERS])
def test_every_built_in_setting_is_explained(name):
    lines = [*describe(name).partition("\nSettings, for")[2].splitlines(), ""]
    settings = [place for place, line in enumerate(lines) if line[:2] == "  " and line[2] != " "]
    unexplained = [lines[place] for place in settings if not lines[place + 1].startswith("      ")]
    assert [line for line in unexplained if "does not take" not in line] == []
