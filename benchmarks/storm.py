"""Timing Storm in a process of its own, which can be stopped. It never imports JAX."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

# Storm's sound methods. The topological one solves strongly connected components in order.
METHODS = "TOPOLOGICAL", "OPTIMISTIC_VALUE_ITERATION", "INTERVAL_ITERATION"


def time_storm(
    model: Path, query: str, method: str, rtol: float, cap: float, repeat: float
) -> dict:
    """The best time of the checks that start within `repeat` seconds, and the initial value.

    Loading the model, a UMB file, is not timed. A first check is stopped after `cap` seconds.
    """
    result = {"peer": f"Storm, {method.lower().replace('_', ' ')}"}
    command = [sys.executable, "-P", __file__, str(model), query, method, str(rtol), str(repeat)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        if child.stdout.readline() != "ready\n":
            return result | {"failed": "Storm could not load the model"}
        timer = threading.Timer(cap, child.kill)
        timer.start()
        began, line = time.perf_counter(), child.stdout.readline()
        timer.cancel()
        if lines := [x for x in (line, *child.stdout) if x.startswith("{")]:
            return result | min(map(json.loads, lines), key=lambda run: run["seconds"])
    if time.perf_counter() - began < 0.9 * cap:
        return result | {"failed": "Storm gave no answer"}
    return result | {"seconds": cap, "capped": True}


def _check(path: str, query: str, method: str, rtol: str, repeat: str) -> None:
    import stormpy
    from stormpy import developer, environments

    developer.set_log_level(developer.LogLevel.OFF)
    model, formula = stormpy.build_model_from_umb(path), stormpy.parse_property(query)
    environment = environments.sound()
    solver = environment.solver()
    solver.min_max().method = getattr(environments.MinMaxMethod, method)
    if method != "TOPOLOGICAL":  # Markov chains have solvers of their own
        solver.set_linear_equation_solver_type(environments.EquationSolverType.NATIVE)
        solver.native().method = getattr(environments.NativeLinearEquationSolverMethod, method)
    for part in solver.min_max(), solver.native():
        part.precision, part.relative_termination_criterion = stormpy.Rational(float(rtol)), True
    print("ready", flush=True)
    began = deadline = time.perf_counter()
    deadline += float(repeat)
    while began <= deadline:
        result = stormpy.model_checking(model, formula, environment=environment)
        seconds = time.perf_counter() - began
        value = result.get_value(model.initial_states[0])
        print(json.dumps({"seconds": seconds, "value": value}), flush=True)
        began = time.perf_counter()


if __name__ == "__main__":
    _check(*sys.argv[1:])
