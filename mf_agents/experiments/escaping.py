"""Users' labels stay text in every format that we write."""

import functools
import re

# Control characters, line breaks, the marks that reorder text, and bytes that were not UTF-8.
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&$~#:@^{}]|(?<=www)\.")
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


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", visible(text))


def latex(text: str) -> str:
    return re.sub(r"(?<!\{-\})\{-\}(?!\{-\})", "-", visible(text).translate(_LATEX))


@functools.lru_cache(maxsize=256)  # the rows of a run repeat its labels
def spreadsheet(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = visible(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
