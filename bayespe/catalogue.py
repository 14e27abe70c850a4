"""Finds the models that ship with bayespe, and users' model files. It imports PyMC only by running one."""

import ast
import runpy
import sys
from collections.abc import Callable
from difflib import get_close_matches
from importlib import import_module, resources
from pathlib import Path
from typing import Any

from bayespe.errors import InputError


def titles() -> dict[str, str]:
    """Each model's name, and the first line of its docstring."""
    files = sorted(resources.files("bayespe.models").iterdir(), key=lambda file: file.name)
    return {
        file.name[:-3]: (ast.get_docstring(ast.parse(file.read_text("utf-8"))) or "").partition("\n")[0]
        for file in files if file.name.endswith(".py") and not file.name.startswith("_")
    }  # fmt: skip


def run_file(path: str) -> dict[str, Any]:
    """The names that a user's Python file defines. It may import its neighbours."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    sys.path.insert(0, str(Path(path).resolve().parent))
    return runpy.run_path(path)


def builder(name: str) -> Callable[..., Any]:
    """The function ``model`` of a catalogue entry or of a .py file."""
    if not isinstance(name, str):
        raise InputError(f"A model is named here by a catalogue entry or a .py file, not by a {type(name).__name__}.")
    if not name.endswith(".py"):
        if name not in (known := titles()):
            near = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, 1))
            raise InputError(
                f"'{name}' is neither a .py file nor in the catalogue, which 'bayespe models' lists.{near}"
            )
        return import_module(f"bayespe.models.{name}").model
    found = run_file(name).get("model")
    if found is None:
        raise InputError(f"{name} must define a function named 'model' that returns a pm.Model.")
    return found if callable(found) else lambda: found
