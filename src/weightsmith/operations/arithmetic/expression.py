"""Parsing a linear expression into one exact coefficient per name. Nothing is evaluated as code."""

import re
from collections.abc import Collection, Mapping
from fractions import Fraction

from weightsmith import limits
from weightsmith.errors import WeightsmithError, refuse

NAME = re.compile(r"[^\W\d]\w*")
_NUMBER = re.compile(r"([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][-+]?[0-9]{1,2})?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|{NAME.pattern}|\S")
_LIST = re.compile(r"\[([^\[\]()]*)\]")
_LOOKALIKES = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{MULTIPLICATION SIGN}", "--*")  # pasted from papers
_LARGEST_COEFFICIENT = 10**30
LAYER_GROUPS = limits.Limit(1000, "groups of layers")

Value = Fraction | dict[str, Fraction]  # a number, or a combination of models


def parse_expression(text: str) -> dict[str, Fraction]:
    """Return the coefficients, in the order in which the names first appear."""
    parser = _ExpressionParser(text)
    value = parser.parse_sum(0)
    if parser.next:
        raise parser.error("this ) closes nothing")
    if not isinstance(value, dict):
        raise parser.error("it names no model")
    if any(abs(weight) > _LARGEST_COEFFICIENT for weight in value.values()):
        raise parser.error("a coefficient is too large")
    return value


def expand_lists(text: str) -> list[str]:
    """Return a plain expression for each group of layers, if the text has lists of numbers such as [0.2, 0.5, 1]."""
    if any(list_names(found[1]) for found in _LIST.finditer(text)):
        raise WeightsmithError("A list in an expression holds only numbers, one for each group of layers.")
    lengths = {found[1].count(",") + 1 for found in _LIST.finditer(text)} or {1}
    if len(lengths) > 1:
        raise WeightsmithError("The lists in an expression must be equally long, with one number for each group.")
    LAYER_GROUPS.check(count := lengths.pop(), "The expression")

    def choose(group: int) -> str:
        return _LIST.sub(lambda found: f"({found[1].split(',')[group].strip()})", text)

    return list(map(choose, range(count)))


def list_names(text: str) -> list[str]:
    return list(dict.fromkeys(token[0] for token in _TOKEN.finditer(text) if NAME.fullmatch(token[0])))


def replace_names(text: str, replacements: Mapping[str, str]) -> str:
    return _TOKEN.sub(lambda token: replacements.get(token[0], token[0]), text)


def check_names(used: Collection[str], given: Collection[str]) -> None:
    refuse(
        [
            *(f"The expression uses {name}, but no {name}=MODEL is given." for name in used if name not in given),
            *(f"{name} is given, but the expression does not use it." for name in given if name not in used),
        ]
    )


class _ExpressionParser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text.translate(_LOOKALIKES)))[::-1]

    @property
    def next(self) -> str:
        return self.tokens[-1][0] if self.tokens else ""

    def error(self, problem: str) -> WeightsmithError:
        column = self.tokens[-1].start() if self.tokens else len(self.text)
        start = max(0, column - 60)
        shown = self.text[start : column + 20]
        return WeightsmithError(f"Cannot read the expression: {problem}.\n  {shown}\n  {' ' * (column - start)}^")

    def parse_sum(self, depth: int) -> Value:
        total = self.parse_product(depth)
        while self.next in ("+", "-"):
            term = self.parse_product(depth)  # its sign is read as part of it
            if isinstance(total, dict) and isinstance(term, dict):
                total |= {name: total.get(name, 0) + weight for name, weight in term.items()}
            elif isinstance(total, Fraction) and isinstance(term, Fraction):
                total += term
            else:
                raise self.error("a number cannot be added to a model")
        return total

    def parse_product(self, depth: int) -> Value:
        value = self.parse_factor(depth)
        while self.next in ("*", "/"):
            operator, other = self.tokens.pop()[0], self.parse_factor(depth)
            if isinstance(other, Fraction):
                if operator == "/" and not other:
                    raise self.error("division by zero")
                value = _scale(value, other if operator == "*" else 1 / other)
            elif operator == "*" and isinstance(value, Fraction):
                value = _scale(other, value)
            else:
                raise self.error("models can only be multiplied or divided by numbers")
        if self.next not in ("+", "-", ")", ""):
            raise self.error("expected +, -, * or /")
        return value

    def parse_factor(self, depth: int) -> Value:
        limits.EXPRESSION_DEPTH.check(depth, "The expression")
        token = self.next
        if token not in ("+", "-", "(") and not NAME.fullmatch(token) and not _NUMBER.fullmatch(token):
            raise self.error("expected a name, a number or (")
        self.tokens.pop()
        if token in ("+", "-"):
            return _scale(self.parse_factor(depth + 1), Fraction(f"{token}1"))
        if token != "(":
            return {token: Fraction(1)} if NAME.fullmatch(token) else Fraction(token)
        value = self.parse_sum(depth + 1)
        if self.next != ")":
            raise self.error("expected )")
        self.tokens.pop()
        return value


def _scale(value: Value, by: Fraction) -> Value:
    return {name: weight * by for name, weight in value.items()} if isinstance(value, dict) else value * by
