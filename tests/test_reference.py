"""Every public name is documented, and the manual lists every name and page."""

import ast
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import jaxdp

ROOT = Path(__file__).parents[1]
MODULES = jaxdp, jaxdp.problems, jaxdp.learning, jaxdp.interop, jaxdp.plot
# A name that two modules export goes by the first of them.
PUBLIC = {
    item: f"{module.__name__}.{name}"
    for module in reversed(MODULES)
    for name in module.__all__
    if not inspect.ismodule(item := getattr(module, name))
}


def gaps(item):
    """What the docstring lacks. It is read from the source, where none is inherited or made up."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]
    if not (text := ast.get_docstring(definition)):
        return ["a docstring"]
    if inspect.isclass(item):
        return []
    signature = inspect.signature(item)
    needed = [rf"\b{name}\b" for name in signature.parameters] + [r"Examples:\n[^>]*>>> "]
    needed += ["Returns:"] * (signature.return_annotation is not None)
    return [pattern for pattern in needed if not re.search(pattern, text)]


def test_public_names_have_docstrings():
    assert not {name: found for item, name in PUBLIC.items() if (found := gaps(item))}


@dataclasses.dataclass
class Bare:
    field: int


class Heir(jaxdp.DenseMDP):
    pass


def terse(model, horizon):
    """Solve the model."""


@pytest.mark.parametrize(("item", "count"), [(Bare, 1), (Heir, 1), (terse, 3)])
def test_automatic_inherited_and_short_docstrings_do_not_count(item, count):
    assert inspect.getdoc(item) and len(gaps(item)) == count


def test_the_reference_has_every_public_name():
    pages = (page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: (\S+)", "\n".join(pages), re.MULTILINE))
    assert not [x for x in PUBLIC.values() if listed.isdisjoint({x, x.rpartition(".")[0]})]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme]
