"""The progress bar of `learn`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_of(name: str, visible: bool) -> Iterator[Callable[..., None]]:
    """A function that takes a (done, total) pair for each limit and shows the nearest to its end."""
    if not visible:
        yield lambda *limits: None
        return
    from rich.markup import escape
    from rich.progress import Progress

    with Progress() as progress:
        task = progress.add_task(escape(name), total=None)

        def show(*limits: tuple[float, float]) -> None:
            shares = [done / total for done, total in limits if 0 < total < math.inf]
            if shares:
                progress.update(task, completed=max(shares), total=1)

        yield show
