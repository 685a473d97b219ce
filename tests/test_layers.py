"""Each layer imports only from itself and those before it."""

import ast
from pathlib import Path

import jaxdp

LAYERS = [
    "archive",
    "arrays",
    "axes",
    "program_cache",
    "programs",
    "stepping",
    "transitions",
    "models",
    "solution",
    "bellman",
    "chains",
    "loop",
    "runtime",
    "solvers",
    "analysis",
    "learning",
    "problems",
    "interop",
    "sweeps",
    "storage",
    "plot",
    "cli",
    "__main__",
]
ROOT = Path(jaxdp.__file__).parent


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("jaxdp."))


def test_imports_point_one_way():
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        if own != "__init__":
            allowed = LAYERS[: LAYERS.index(own) + 1]
            assert set(imported_layers(path)) <= set(allowed), path
