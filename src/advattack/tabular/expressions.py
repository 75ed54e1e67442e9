"""The expression language of `dataset.rules`. It is parsed with `ast`, and never compiled or executed."""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from advattack.errors import AdvattackError

MAX_LENGTH = 1000
MAX_NODES = 300
_ARITHMETIC: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": lambda x: np.abs(x),
    "min": lambda first, *others: functools.reduce(np.minimum, others, first),
    "max": lambda first, *others: functools.reduce(np.maximum, others, first),
    "round": lambda x, decimals=0: np.round(x, int(decimals)),
    "floor": lambda x: np.floor(x),
    "ceil": lambda x: np.ceil(x),
    "sqrt": lambda x: np.sqrt(x),
    "log": lambda x: np.log(x),
    "exp": lambda x: np.exp(x),
}
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.lt, ast.Gt: operator.gt, ast.GtE: operator.gt}
_SYNTAX = (ast.Compare, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.boolop, ast.Not)
_SYNTAX += (ast.Eq, ast.NotEq, ast.In, ast.NotIn, ast.List, ast.Tuple, *_ARITHMETIC, *_ORDERS)  # type: ignore[assignment]
_HELP = (
    "A rule compares columns, numbers and quoted text, as in owed <= limit or ratio == owed / limit. It may use "
    f"+ - * / // % **, and, or, not, in [...] and {', '.join(_FUNCTIONS)}. Put `backticks` around a name with spaces."
)


def parse(text: str) -> ast.expr:
    """Return the syntax tree of a condition.

    Raises:
        AdvattackError: `text` is too long, is not a condition, or uses syntax that `evaluate` lacks.
    """
    quoted: dict[str, str] = {}

    def replace_quoted_name(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        quoted[name := f"_quoted_{len(quoted)}_"] = match[1]
        return f" {name} "

    if len(text) > MAX_LENGTH:
        raise AdvattackError(f"The rule {text:.40}... has over {MAX_LENGTH:,} characters. Split it.")
    try:
        tree = ast.parse(
            re.sub(r"""'[^']*'|"[^"]*"|`([^`]+)`""", replace_quoted_name, text).strip(), mode="eval"
        ).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise AdvattackError(f"Cannot read the rule {text}. {_HELP}") from None
    nodes = list(ast.walk(tree))
    if sum(isinstance(node, ast.expr) for node in nodes) > MAX_NODES:
        raise AdvattackError(f"The rule {text:.40}... has over {MAX_NODES} terms. Split it.")
    if not _is_condition(tree) or not all(map(_is_known, nodes)):
        raise AdvattackError(f"Cannot use the rule {text}. {_HELP}")
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
    return tree


def find_column_nodes(tree: ast.expr) -> list[ast.Name]:
    """Return the nodes that name columns."""
    functions = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in functions]


def find_compared_literals(tree: ast.expr) -> Iterator[tuple[str, str | float, bool]]:
    """Yield (column name, literal, is_equality) for each comparison of a bare column with a literal.

    `==`, `!=`, `in` and `not in` are equalities.
    """
    for node in ast.walk(tree):
        if not isinstance(node, ast.Compare):
            continue
        for comparison, left, right in zip(
            node.ops, [node.left, *node.comparators], node.comparators, strict=False
        ):
            for item in getattr(right, "elts", [right]):
                for column, other in itertools.permutations([left, item]):
                    if isinstance(column, ast.Name) and (literal := _get_literal(other)) is not None:
                        yield column.id, literal, type(comparison) not in _ORDERS


def _get_literal(node: ast.expr) -> str | float | None:
    match node:
        case ast.Constant(str() | int() | float() as constant):
            return constant
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    return None


def evaluate(tree: ast.expr, columns: Mapping[str, np.ndarray], tolerance: float) -> np.ndarray:
    """Evaluate `tree` on (rows,) `columns`. Numbers are floats, equal within the relative `tolerance`."""

    def evaluate_number(node: ast.expr) -> np.ndarray:
        return np.asarray(evaluate_node(node), float)

    def evaluate_condition(node: ast.expr) -> np.ndarray:
        return evaluate_number(node) != 0

    def evaluate_node(node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return columns[name]
            case ast.Constant(constant):
                return np.array(constant, object if isinstance(constant, str) else float)
            case ast.List(items) | ast.Tuple(items):
                return [evaluate_node(item) for item in items]
            case ast.UnaryOp(ast.Not(), operand):
                return ~evaluate_condition(operand)
            case ast.UnaryOp(sign, operand):
                return _ARITHMETIC[type(sign)](evaluate_number(operand))
            case ast.BinOp(left, operation, right):
                return _ARITHMETIC[type(operation)](evaluate_number(left), evaluate_number(right))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(evaluate_number, arguments))
            case ast.BoolOp(connective, operands):
                join = np.logical_and if isinstance(connective, ast.And) else np.logical_or
                return functools.reduce(join, map(evaluate_condition, operands))
            case ast.Compare(first, comparisons, others):
                sides = [evaluate_node(side) for side in (first, *others)]
                return functools.reduce(np.logical_and, map(compare_values, comparisons, sides, sides[1:]))
        raise AssertionError(node)

    def is_equal(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if object not in (left.dtype, right.dtype):
            return np.isclose(left, right, rtol=tolerance, atol=0)
        if left.dtype != right.dtype:
            raise ValueError("it compares text with a number")
        return np.asarray(left == right, bool)

    def compare_values(comparison: ast.cmpop, left: Any, right: Any) -> np.ndarray:
        if isinstance(comparison, ast.In | ast.NotIn):
            is_member = functools.reduce(np.logical_or, [is_equal(left, item) for item in right])
            return is_member ^ isinstance(comparison, ast.NotIn)
        if isinstance(comparison, ast.Eq | ast.NotEq):
            return is_equal(left, right) ^ isinstance(comparison, ast.NotEq)
        is_strict, same = np.asarray(_ORDERS[type(comparison)](left, right), bool), is_equal(left, right)
        return is_strict | same if isinstance(comparison, ast.LtE | ast.GtE) else is_strict & ~same

    with np.errstate(all="ignore"):
        return np.asarray(evaluate_node(tree))


def _is_condition(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare | ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not)


def _is_known(node: ast.AST) -> bool:
    match node:
        case ast.Constant(constant):
            return isinstance(constant, int | float | str)
        case ast.Call(function, _, keywords):
            return isinstance(function, ast.Name) and function.id in _FUNCTIONS and not keywords
        case ast.Compare(_, comparisons, others):
            return all(
                isinstance(comparison, ast.In | ast.NotIn) == bool(getattr(other, "elts", None))
                for comparison, other in zip(comparisons, others, strict=True)
            )
    return isinstance(node, _SYNTAX)
