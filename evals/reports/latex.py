"""Escaping text for LaTeX, and the booktabs float that every exported table uses."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from evals.reports.blocks import collapse_whitespace

_GREEK_COMMANDS = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_GREEK = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_COMMANDS.split(), strict=True))
_MATH_COMMANDS = _GREEK | {"µ": "mu", "×": "times", "±": "pm", "≤": "leq", "≥": "geq", "→": "rightarrow", "·": "cdot"}
_COMMANDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "`": "textasciigrave",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
    "–": "textendash",
    "—": "textemdash",
    "‘": "textquoteleft",
    "’": "textquoteright",
    "“": "textquotedblleft",
    "”": "textquotedblright",
    '"': "textquotedblright",
    "†": "dag",
    "…": "dots",
    "ß": "ss",
    "æ": "ae",
    "Æ": "AE",
    "œ": "oe",
    "Œ": "OE",
    "ø": "o",
    "Ø": "O",
    "ł": "l",
    "Ł": "L",
    "ı": "i",
}
_SYMBOLS = {
    **{character: f"\\{character}" for character in "_&%$#{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # After \\ or a rule, these would start its options.
    **{character: f"\\{command}{{}}" for character, command in _COMMANDS.items()},
    **{character: f"\\ensuremath{{\\{command}}}" for character, command in _MATH_COMMANDS.items()},
    "²": r"\textsuperscript{2}",
    "³": r"\textsuperscript{3}",
}
# Combining characters, and the accent commands that even the default font encoding has.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)
_OPENING_QUOTE = re.compile(r'(?<![^\s(\[])"(?=\S)')
_LIGATURE = re.compile(r"([-,'])(?=\1)")  # Doubled, these would merge into a dash or a quotation mark.
CODE_POINT = re.compile(r"\{\[\}(U\+[0-9A-F]{4,6})\{\]\}")
LATEX_TEMPLATE = r"""%% Needs \usepackage{booktabs,graphicx}
\begin{table}[tp]
\centering
\caption{%(caption)s}
\label{tab:%(label)s}
\smallskip
\footnotesize
\setlength{\tabcolsep}{3pt}
%% The table shrinks only if it is too tall for the page, or wider than the text.
\resizebox*{!}{\ifdim\totalheight>0.88\textheight 0.88\textheight\else\totalheight\fi}{\parbox{\linewidth}{\centering
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{l%(columns)s}
\toprule
%(lines)s
\bottomrule
\end{tabular}}
\par\smallskip
\scriptsize\raggedright
%(notes)s
}}
\end{table}
"""


def escape_latex(text: str) -> str:
    """Escape `text` as ASCII LaTeX that compiles under every engine and font encoding, without a package.

    A character that the standard fonts lack, such as an emoji, becomes its code point: [U+1F680].
    """
    one_line = collapse_whitespace(unicodedata.normalize("NFC", text)).strip()
    escaped = "".join(map(_escape_character, _OPENING_QUOTE.sub("“", one_line)))
    return _LIGATURE.sub(r"\1\\kern0pt{}", escaped)


def _escape_character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isascii():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def format_latex_row(first: str, cells: list[str]) -> str:
    return " & ".join([first, *cells]) + r" \\"


def format_latex_float(
    caption: str, label: str, column_count: int, lines: Sequence[str], letters: Mapping[str, str]
) -> str:
    """Wrap the table's `lines`. `column_count` omits the names' column, and `letters` has each note's letter."""
    return LATEX_TEMPLATE % {
        "caption": escape_latex(caption),
        "label": label,
        "columns": "c" * column_count,
        "lines": "\n".join(lines),
        "notes": "\n".join(rf"\textsuperscript{{{letters[note]}}}\,{escape_latex(note)}\quad" for note in letters),
    }
