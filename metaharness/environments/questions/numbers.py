"""Numbers in labels and in answers."""

import math
import re
import unicodedata
from collections.abc import Iterable

from metaharness.labels import boxed

TOLERANCE = 1e-6
NUMBER = (
    r"(?:(?<![\w)])[-\u2212])?[$€£]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))"
    r"(?:\.\d+)?(?:[eE][-+]?\d+)?(?:/\d+)?"
)


def is_near(answer: str, label: str) -> bool:
    found = re.findall(NUMBER, boxed(answer) or answer)
    return bool(found) and math.isclose(_value(found[-1]), _value(label), rel_tol=TOLERANCE)


def with_points(labels: Iterable[str]) -> dict[str, str]:
    """Each label with a decimal point and no grouping, if the labels show which mark is which."""
    texts = {label: re.sub(r"\s", "", unicodedata.normalize("NFKC", label)) for label in labels}
    marks = {mark for text in texts.values() for mark in _decimal_marks(text)}
    if len(marks) != 1:
        return texts
    grouping = "." if marks == {","} else ","
    return {label: text.replace(grouping, "").replace(",", ".") for label, text in texts.items()}


def fault(label: str) -> str:
    if "," in label or not re.fullmatch(NUMBER, label.removesuffix("%")):
        return f"its label {label!r} is no number, or could be two. Write it as 1234.5 is written."
    return ""


def _decimal_marks(text: str) -> list[str]:
    """1,234 shows nothing. 1,5 and 0,125 and 1.234,567 show a comma, and so does 1.234.567."""
    marks = re.findall("[.,]", text)
    if len(marks) > 1:
        return [marks[-1] if len(set(marks)) > 1 else {",": ".", ".": ","}[marks[0]]]
    return [] if re.fullmatch(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*", text) else marks


def _value(number: str) -> float:
    top, _, bottom = re.sub(r"[,$€£%]", "", number).replace("\u2212", "-").partition("/")
    return float(top) / (float(bottom or 1) or math.nan)
