"""What math-verify misreads: plain-text formulas, powers of ten, times, words and bases."""

import re
from decimal import Decimal

from metaharness.environments.questions.numbers import POWER_OF_TEN

NAMES = "pi|sqrt|sin|cos|tan|cot|sec|csc|log|ln|exp|infty|theta|alpha|beta"
LATEX = {
    r"\u2212": "-",
    r"\*\*": "^",
    "π": r"\\pi ",
    r"∞|(?<![\\A-Za-z])inf(?:inity)?\b": r"\\infty ",
    r"√(\d+|[a-z])": r"\\sqrt{\1}",
    "√": "sqrt",
    rf"(?<![\\A-Za-z])({NAMES})(?![A-Za-z])": r"\\\1",
    r"(\\sqrt|\^)\(((?:[^()]|\([^()]*\))*)\)": r"\1{\2}",
    r"\^(-?\d{2,}|-\d)": r"^{\1}",
}
TEXT = r"\\(?:text|textbf|mathrm|mbox)\s*\{([^{}]*)\}"


def is_formula(text: str) -> bool:
    """Not a sentence, in which math-verify must look for the formula."""
    bare = re.sub(rf"{TEXT}|\\(?:begin|end)\{{\w+\}}|\\[A-Za-z]+|{NAMES}|inf(?:inity)?", " ", text)
    words = re.search(r"[A-Za-z]{3}|\b(?:is|so|or|of|to|it)\b|(?<!\\)\$|\n|\\[(\[]", bare)
    return bool(text) and (not words or text.isalpha())


def as_latex(formula: str) -> str:
    number = re.sub(POWER_OF_TEN, r"e\1\2\3", formula)
    if match := re.fullmatch(
        r"(-?\d+(?:\.\d+)?[eE][-+]?\d{1,3})(\s*(?:\\[, ]\s*)?\\text.*)?", number
    ):
        return f"{Decimal(match[1]):f}"
    for pattern, latex in LATEX.items():
        formula = re.sub(pattern, latex, formula)
    return formula


def by_sight(given: str, gold: str) -> bool | None:
    """Whether they are equal, where that must not be left to algebra."""
    given, gold, written = _bare(given), _bare(gold), gold
    if given == gold:
        return True
    # As a ratio, 6:20 is 3:10. As a product, `salt` is `last`.
    if re.fullmatch(r"\d+(?::[0-5]\d)+", clock := re.sub(r"(?i)[ap]\.?m\.?$", "", gold)):
        return given.lstrip("0").casefold() in (clock.lstrip("0"), gold.lstrip("0").casefold())
    is_word = gold.isalpha() and len(gold) > 2 and not re.fullmatch(rf"(?:{NAMES})\w?", gold)
    if is_word and (re.search(TEXT, written) or [*gold] != sorted(gold)):
        return given.casefold() == gold.casefold()
    # A problem that asks for base 6 is answered by 31 too, but not by 31 in base 7.
    if based := re.fullmatch(r"([\dA-F]+)_\{?(\d+)\}?", given):
        return gold.strip("{}").replace("{", "") == f"{based[1]}_{based[2]}" or (
            based[2] == "10" and gold == based[1]
        )
    return None


def _bare(formula: str) -> str:
    return re.sub(r"(?<!\d)\s+|\s+(?![\s\d])|\\[,!]|(?<!\\)\$", "", re.sub(TEXT, r"\1", formula))
