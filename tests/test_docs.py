"""Every snippet of the manual and every example runs, and prints what it says."""

import ast
import contextlib
import doctest
import importlib
import io
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdp

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A comment after `print` that consists of numbers and brackets is what it prints.
PRINTED = re.compile(r"print\(.*\)  # ([-+\d.e,\s\[\]()]+)")
WORD = re.compile(r"[^][\s]+|[][]")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted(ROOT.glob("jaxdp/**/*.py"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    x64 = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", x64)  # an example may set it, as a user's script would


def text_of(path):
    return path.read_text(encoding="utf-8")


def snippets(page):
    return SNIPPET.findall(text_of(page))


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run_and_print_what_they_say(page):
    namespace = {"__name__": "__main__"}
    for snippet in snippets(page):
        for statement in ast.parse(snippet).body:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(ast.Module([statement], []), page.name, "exec"), namespace)
            if said := PRINTED.fullmatch(snippet.splitlines()[statement.lineno - 1]):
                assert WORD.findall(output.getvalue()) == WORD.findall(said[1]), said[0]
    assert "jaxdp" in namespace


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_print_a_result(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.slow
@pytest.mark.parametrize("name", [module_name(p) for p in SOURCES if ">>> " in text_of(p)])
def test_docstring_examples_print_what_they_say(name):
    common = {"jaxdp": jaxdp, "jax": jax, "jnp": jax.numpy, "np": np}
    module = importlib.import_module(name)
    failed, tried = doctest.testmod(
        module, extraglobs=common, verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE
    )
    assert not failed and (tried or "+SKIP" in text_of(Path(module.__file__)))


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", text_of(page)):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
