"""Fixtures that several test files share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
os.environ["JAXDP_CACHE"] = "off"  # never the user's own


@pytest.fixture(scope="session")
def python():
    """A context that runs ``python *arguments`` in the repository, and kills it at the end."""

    @contextlib.contextmanager
    def start(*arguments, prefix=(), **environment):
        with subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


@pytest.fixture(autouse=True, scope="module")
def compile_quickly(request):
    """Compiling takes most of the time, so only the core's tests pay for fully optimised code."""
    core = request.path.stem in ("test_bounds", "test_solvers", "test_batches")
    jax.config.update("jax_disable_most_optimizations", not core)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not core)  # child processes must round alike
