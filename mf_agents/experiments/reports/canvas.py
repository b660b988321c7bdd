"""Figures in the user's size and style, drawn without pyplot: no window opens and no global state changes."""

import math
import tempfile
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import matplotlib
import matplotlib.style
from matplotlib.animation import Animation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mf_agents.experiments import labels
from mf_envs import checks
from mf_envs.storage import PathLike, atomic_file

Size = tuple[float, float] | None
Style = str | Path | Mapping[str, object] | Sequence[str | Path | Mapping[str, object]] | None

PANEL_INCHES = (4.6, 3.6)
SIZE_INCHES = (1, 60)
NARROW_INCHES = 4.5  # a figure for one column of a paper gets smaller text
LEGEND_SHARE = 0.35  # the most of a figure's height that a legend takes
# Publishers refuse the Type 3 fonts that Matplotlib would embed.
_TRUE_TYPE = {"pdf.fonttype": 42, "ps.fonttype": 42}
_BASE_STYLE = _TRUE_TYPE | {"savefig.dpi": 150}
_OWN_STYLE = {"text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
_NARROW_STYLE = {"font.size": 7, "axes.titlesize": "medium"}


class Look(TypedDict):
    size: Size
    style: Style


class StyledFigure(Figure):
    """A figure that keeps its style when it is saved. Matplotlib reads fonts and ticks only then."""

    def __init__(self, size: tuple[float, float], styles: list[Any]) -> None:
        super().__init__(size, layout="compressed")
        self.styles = styles

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.style.context(self.styles):
            super().savefig(*arguments, **options)


def checked_look(size: Sequence[float] | None, style: Style) -> Look:
    """So that a command can refuse them before it does any work."""
    for name in _styles(style):
        if isinstance(name, str) and "." not in name:
            checks.one_of("style", name, ["default", *matplotlib.style.available])
    if size is None:
        return {"size": None, "style": style}
    if len(size) != 2:
        raise ValueError(f"the size must be a width and a height in inches, got {size!r}")
    width, height = (checks.real_number("the size in inches", side, *SIZE_INCHES) for side in size)
    return {"size": (width, height), "style": style}


@contextmanager
def drawing(rows: float, columns: float, size: Size = None, style: Style = None) -> Iterator[Figure]:
    """An empty figure to draw on inside the block. Without a `size`, it fits a grid of panels."""
    size = checked_look(size, style)["size"] or (max(5.6, PANEL_INCHES[0] * columns), PANEL_INCHES[1] * rows)
    own = _OWN_STYLE | ({"font.size": 9} if size[0] >= NARROW_INCHES else _NARROW_STYLE)
    styles: list[Any] = [_BASE_STYLE]
    for one in _styles(style) or [own]:
        # A style such as "default" resets every setting.
        styles += [one] if isinstance(one, Mapping) else [one, _TRUE_TYPE]
    with matplotlib.style.context(styles):
        yield StyledFigure(size, styles)


@contextmanager
def panel_grid(panels: int, size: Size = None, style: Style = None) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure with this many axes, in up to three columns."""
    columns = 2 if panels == 4 else min(3, panels)
    rows = math.ceil(panels / columns)
    with drawing(rows, columns, size, style) as figure:
        yield figure, [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]


def legend_below(figure: Figure, entries: Mapping[str, Artist], may_grow: bool) -> None:
    """One legend under all the panels, where it covers nothing. A long one gets room, or smaller letters."""
    if not entries:
        return
    for scale in (1, 0.85, 0.7, 0.6):
        room = round(1.3 * characters(figure) / scale)
        legend = figure.legend(
            entries.values(),
            [shown(entry, room - 5) for entry in entries],
            loc="outside lower center",
            ncols=max(1, room // (max(map(len, entries)) + 7)),
            frameon=False,
            fontsize=scale * matplotlib.rcParams["font.size"],
        )
        inches = legend.get_window_extent().height / figure.dpi
        if inches <= LEGEND_SHARE * figure.get_figheight():
            return
        if may_grow or scale == 0.6:
            # Even a given size gives way, or the legend would squeeze the panels to nothing.
            figure.set_figheight((1 - LEGEND_SHARE) * figure.get_figheight() + inches)
            return
        legend.remove()


def figure_files(path: PathLike) -> list[Path]:
    """The path itself if its suffix names a format, or else a PNG and a PDF file."""
    if Path(path).suffix[1:].lower() in FigureCanvasBase.get_supported_filetypes():
        return [Path(path)]
    return [Path(f"{path}.png"), Path(f"{path}.pdf")]


def save_figure(figure: Figure, path: PathLike) -> None:
    for file in figure_files(path):
        with atomic_file(file) as target:
            figure.savefig(target, format=file.suffix[1:].lower())
        # The layout is the slow part, and the files can share it.
        figure.set_layout_engine("none")


def save_animation(animation: Animation, file: Path) -> None:
    """As a GIF. Matplotlib writes one only to a path."""
    with tempfile.TemporaryDirectory() as folder, atomic_file(file) as target:
        draft = Path(folder, "animation.gif")
        animation.save(draft, writer="pillow", dpi=100)
        target.write(draft.read_bytes())


def shown(label: str, width: int = 48) -> str:
    """A user's label as Matplotlib must get it, on up to three lines."""
    escaped = labels.latex if matplotlib.rcParams["text.usetex"] else labels.mathtext
    if label.startswith(labels.MATH):
        return escaped(label)
    return "\n".join(map(escaped, textwrap.wrap(labels.visible(label), width, max_lines=3, placeholder=" …")))


def characters(figure: Figure, columns: int = 1) -> int:
    """About how many letters of a title fit across one of so many columns of panels."""
    return max(12, int(figure.get_figwidth() / columns * 95 / matplotlib.rcParams["font.size"]))


def _styles(style: Style) -> list[str | Path | Mapping[str, object]]:
    return [style] if isinstance(style, (str, Path, Mapping)) else list(style or ())
