"""Imports run one way."""

import ast
from pathlib import Path

import bayespe

#: A module may import from its own entry and from those before it.
ORDER = [
    "errors",
    "names",
    "numbers",
    "progress",
    "files",
    "foreign",
    "arguments",
    "functions",
    "catalogue",
    "numerics",
    "graph",
    "model",
    "labels",
    "readers",
    "laws",
    "losses",
    "actions",
    "compile",
    "conjugate",
    "layers",
    "simplify",
    "solvers",
    "sampling",
    "validation",
    "estimates",
    "pipeline",
    "posterior",
    "api",
    "pipeline.batches",
    "priors",
    "classical",
    "decision",
    "validation.samplers",
    "testing",
    "plots",
    "cli",
]
ROOT = Path(bayespe.__file__).parent


def entry(module):
    parts = module.split(".")[1:]
    return next((name for name in (".".join(parts[:2]), *parts[:1]) if name in ORDER), None)


def imports(tree):
    """All but those that only a type checker sees."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bayespe"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imports(node)


def test_imports_run_one_way():
    backward = []
    for path in ROOT.rglob("*.py"):
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        if module not in ("bayespe.__init__", "bayespe.__main__"):
            # A result imports its plot when asked for it, and the plot is handed plain data.
            wanted = {entry(name) for name in imports(ast.parse(path.read_text()))} - {None, "plots"}
            backward += [f"{module}: {name}" for name in wanted if ORDER.index(name) > ORDER.index(entry(module))]
    assert not backward
