"""Run a page's code. As a script, this rewrites the tutorials' printed output and their pictures."""

import contextlib
import io
import re
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parent
# A block of code, and the block of output that may follow it.
PYTHON = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?", re.S | re.M)


def run(page: Path) -> Iterator[tuple[re.Match[str], str]]:
    """Run the blocks in turn, in the current folder, and yield each with what it printed.

    A block whose first line is "# name.py" is saved under that name, as a reader would do.
    """
    module = sys.modules["page"] = types.ModuleType("page")
    sys.path.insert(0, folder := str(Path.cwd()))
    try:
        for block in PYTHON.finditer(page.read_text(encoding="utf-8")):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                if saved := re.match(r"# (\w+\.py)\n", block["code"]):
                    Path(saved[1]).write_text(block["code"], encoding="utf-8")
                else:
                    exec(compile(block["code"], str(page), "exec"), vars(module))
            yield block, printed.getvalue()
    finally:
        sys.path.remove(folder)


def refresh(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block, printed in reversed(list(run(page))):
            if block["output"] is not None:
                text = text[: block.start("output")] + printed.rstrip() + "\n" + text[block.end("output") :]
        for picture in Path().glob("*.png"):
            shutil.copy(picture, DOCS / "pictures")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted((DOCS / "tutorials").glob("*.md")):
        refresh(Path(name).resolve())
