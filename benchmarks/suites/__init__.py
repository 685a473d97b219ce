"""Every module here is a suite, and `python -m benchmarks` finds it. It defines two functions:

    jobs(options) -> {name: function that measures, and returns a row: a dictionary fit for JSON}
    tables(rows) -> {table name: Markdown}, from the rows that succeeded, each with its "name"

and optionally `plot(rows, folder)`. A row with `"correct": False` fails the run. A row that has
`"seconds"` and `"peers"`, as `race.race` returns, is listed among the losses if a peer was faster,
and so is each of its `"parts"`. Each table goes between its markers in docs/benchmarks.md. One that
has no markers yet gets a new section, whose heading and text are the module's docstring.
"""

import importlib
import pkgutil
from types import ModuleType


def discover() -> dict[str, ModuleType]:
    """The suites by name. The headline comes first, in case the run is cut short."""
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    names.sort(key=lambda name: name != "workloads")
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}
