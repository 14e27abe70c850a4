"""Every public argument, field and result is documented, and none is typed as Any."""

import dataclasses
import inspect
import re
from functools import cached_property
from typing import Any

import pytest

import bayespe as bpe
from bayespe.posterior.conflict import Conflict
from bayespe.posterior.sensitivity import Sensitivity

OBJECTS = [getattr(module, name) for module in (bpe, bpe.losses, bpe.priors, bpe.testing) for name in module.__all__]
CLASSES = [*filter(inspect.isclass, OBJECTS), Conflict, Sensitivity]
MEMBERS = {
    f"{cls.__name__}.{name}": getattr(cls, name) for cls in CLASSES for name in vars(cls) if not name.startswith("_")
}
FUNCTIONS = {f.__name__: f for f in OBJECTS if inspect.isfunction(f)}
FUNCTIONS |= {name: member for name, member in MEMBERS.items() if inspect.isfunction(member)}
PROPERTIES = {name: member for name, member in MEMBERS.items() if isinstance(member, property | cached_property)}
RECORDS = {cls.__name__: cls for cls in CLASSES if dataclasses.is_dataclass(cls)}


def each(things):
    return pytest.mark.parametrize("thing", things.values(), ids=things)


def undocumented(thing):
    """The parameters that head no entry of the docstring."""
    heads = re.findall(r"^([\w*]+(?:, \w+)*)(?: : .*)?\n    \S", inspect.getdoc(thing) or "", re.MULTILINE)
    return set(inspect.signature(thing).parameters) - {"self", *re.findall(r"\w+", " ".join(heads))}


@each(FUNCTIONS | RECORDS)
def test_parameters_are_documented(thing):
    assert not undocumented(thing)


@each(FUNCTIONS)
def test_the_result_is_documented(thing):
    assert inspect.signature(thing).return_annotation is None or "Returns\n-------" in (inspect.getdoc(thing) or "")


@each(PROPERTIES)
def test_properties_are_documented(thing):
    assert thing.__doc__


@each(FUNCTIONS | RECORDS)
def test_nothing_is_typed_as_any(thing):
    signature = inspect.signature(thing)
    named = [p.annotation for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    assert Any not in [*named, signature.return_annotation]
