"""Checks the signatures in docs/api.md against the source."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import advattack
from advattack.evaluation.comparison.evaluations import EvaluationComparison
from advattack.evaluation.comparison.runner import Comparison
from advattack.evaluation.paired import Difference
from advattack.evaluation.sweep import ModelRanking
from advattack.reporting.statistics import Interval
from advattack.tasks.base import Targets, Task

PAGE = Path(__file__).parents[2] / "docs/api.md"
STUB_SOURCE = "\n".join(re.findall(r"^```text\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL))
STUBS = {
    node.target.id if isinstance(node, ast.AnnAssign) else node.name: node
    for node in ast.parse(STUB_SOURCE).body
}
UNEXPORTED_CLASSES = {
    cls.__name__: cls
    for cls in (Comparison, Difference, EvaluationComparison, Interval, ModelRanking, Targets, Task)
}


def parse_definition(definition):
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def format_signature(function):
    return f"({ast.unparse(function.args)}) -> {ast.unparse(function.returns)}"


def get_member_types(class_node):
    """Return {name: signature or type} of methods, properties, fields and attributes. It is None if inferred."""
    members = {}
    for node in ast.walk(class_node):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            members.setdefault(node.attr, None)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Attribute):
            members[node.target.attr] = ast.unparse(node.annotation)
    for node in class_node.body:
        if isinstance(node, ast.AnnAssign):
            default = f" = {ast.unparse(node.value)}" if node.value else ""
            members[node.target.id] = ast.unparse(node.annotation) + default
        elif isinstance(node, ast.FunctionDef):
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            members[node.name] = ast.unparse(node.returns) if is_property else format_signature(node)
    return members


def test_every_public_name_is_documented():
    assert set(advattack.__all__) - set(STUBS) == set()


@pytest.mark.parametrize("name", STUBS)
def test_documented_signature_matches_the_source(name):
    stub, definition = STUBS[name], UNEXPORTED_CLASSES.get(name) or getattr(advattack, name)
    if isinstance(stub, ast.AnnAssign):
        assert type(definition).__name__ == ast.unparse(stub.annotation)
        return
    if isinstance(stub, ast.FunctionDef):
        assert format_signature(stub) == format_signature(parse_definition(definition))
        return
    actual_types = {}
    for base in reversed(definition.__mro__):
        if base.__module__.startswith("advattack"):
            actual_types |= get_member_types(parse_definition(base))
    for member, documented_type in get_member_types(stub).items():
        assert actual_types[member] in (documented_type, None), member
