import operator
from fractions import Fraction

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
TOOL = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "One exact operation on two numbers or fractions.",
        "parameters": {
            "type": "object",
            "properties": {
                "left": {"type": "string"},
                "sign": {"type": "string", "enum": list(OPERATORS)},
                "right": {"type": "string"},
            },
            "required": ["left", "sign", "right"],
        },
    },
}


def calculate(left: str, sign: str, right: str) -> str:
    return str(OPERATORS[sign](Fraction(left), Fraction(right)))
