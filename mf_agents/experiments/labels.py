"""Users' labels stay text in every format that we write, unless they start with "math:".

In such a label, what stands between dollar signs is LaTeX mathematics.
"""

import functools
import re
from collections.abc import Callable

MATH = "math:"

# Control characters, line breaks, the marks that reorder text, and bytes that were not UTF-8.
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&$~#@^{}]|:(?! )|(?<=www)\.")
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    # After a line break, LaTeX would read [ and * as arguments; others form ligatures.
    | {sign: "{" + sign + "}" for sign in "[]*-"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
    }
)


def visible(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def plain(label: str) -> str:
    return visible(label.removeprefix(MATH))


def markdown(label: str) -> str:
    return _escaped(
        label, lambda text: _MARKDOWN.sub(r"\\\g<0>", text), lambda math: math.replace("|", r"\|")
    )


def latex(label: str) -> str:
    return _escaped(label, lambda text: re.sub(r"(?<!\{-\})\{-\}(?!\{-\})", "-", text.translate(_LATEX)))


def mathtext(label: str) -> str:
    """For Matplotlib's own typesetting."""
    return _escaped(label, lambda text: text.replace("$", r"\$"))


def check_label(label: str) -> None:
    """Refuse mathematics that a figure could not show, before a sweep is run for it."""
    if label.startswith(MATH):
        from matplotlib.mathtext import MathTextParser

        try:
            MathTextParser("path").parse(mathtext(label))
        except ValueError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ValueError(f"Matplotlib cannot typeset the label {label!r}: {cause}") from None


@functools.lru_cache(maxsize=256)  # the rows of a run repeat its labels
def spreadsheet(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = plain(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escaped(label: str, text: Callable[[str], str], math: Callable[[str], str] = str) -> str:
    parts = re.split(r"(\$[^$]+\$)", plain(label)) if label.startswith(MATH) else [visible(label)]
    return "".join(math(part) if place % 2 else text(part) for place, part in enumerate(parts))
