"""The path that every solver's call takes."""

import dataclasses
import functools

import jax
import numpy as np

from jaxdp.arrays import default_device, is_traced, precision_of
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.base import MDP
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.buckets import in_bucket
from jaxdp.runtime.checkpoint import fingerprint
from jaxdp.runtime.failure import mask_failures, raise_on_failure
from jaxdp.runtime.members import absorbing_vmap, as_returned, is_concrete
from jaxdp.runtime.options import Options
from jaxdp.runtime.placement import read_devices
from jaxdp.runtime.schedules import like_accelerator
from jaxdp.runtime.solving import solve_from_host, solve_traced
from jaxdp.solution import Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.derivatives import with_derivative
from jaxdp.solvers.ordered.routing import solve_along_graph, solve_banded

# The fields that are costs if the model's rewards are.
_SIGNED = "values", "q", "gain", "gains", "history"


def run(mdp: MDP, algorithm: Algorithm, options: Options) -> Solution:
    """Solve every member of ``mdp``. Algorithms always maximise."""
    settings = arguments.settings(mdp, options)
    if (rtol := options.get("rtol")) is not None:
        settings = dataclasses.replace(settings, rtol=arguments.positive(mdp, "rtol", rtol))
    if is_traced(settings):  # they only steer the way to the answer
        settings = jax.lax.stop_gradient(settings)
    if (
        mdp.maybe_undiscounted
        and not is_traced(mdp._complement)
        and not np.asarray(mdp._complement).any()
    ):
        algorithm = algorithm.undiscounted() or algorithm
    solve = functools.partial(_solve, options)
    solution = with_derivative(solve, mdp, Problem(algorithm, settings))
    signed = {name: mdp.signed(getattr(solution, name)) for name in _SIGNED if mdp.minimize}
    solution = solution.replace(**signed, labels=mdp.labels) if signed or mdp.labels else solution
    if options.get("throw", True) and not is_traced(solution.status):
        raise_on_failure(solution)
    return solution


def _solve(options: Options, mdp: MDP, problem: Problem) -> Solution:
    device = (read_devices(options.get("devices")) or [default_device()])[0]
    on_cpu = not like_accelerator(device.platform)

    def solve(batch: Batch, options: Options = options) -> Solution:
        if not is_concrete(batch):
            return loop(batch, options)
        solution = solve_along_graph(batch, options, solve)
        solution = solution or (solve_banded(batch, options, loop) if on_cpu else None)
        return solution or loop(batch, options)

    def loop(batch: Batch, options: Options) -> Solution:
        mdp, problem = batch.operands
        if problem.settings.rtol is not None:
            raise ValueError(
                "rtol needs solve, evaluate_policy, reach_probability or shortest_path, called "
                "outside jit and vmap and without checkpoint or devices, for a model whose "
                "transitions can be listed; pass tol instead"
            )
        fastest = mdp.fastest_form() if on_cpu else mdp
        if not is_concrete(batch):
            return solve_traced(Batch.of(fastest, problem), options)
        identity = functools.partial(fingerprint, mdp, problem)

        def drive(mdp: MDP, problem: Problem) -> Solution:
            solve = functools.partial(solve_from_host, options=options, identity=identity)
            batch = Batch.of(mdp, problem)
            return solve(batch) if options.get("devices") is not None else in_bucket(solve, batch)

        return problem.algorithm.solve_concrete(fastest, problem.settings, drive)

    with precision_of(mdp.dtype):
        batch = Batch.of(mdp, problem)
        if on_cpu and not is_concrete(batch):  # while a constant table can still be looked at
            batch = Batch.of(mdp.fastest_form(), problem)
        solution = absorbing_vmap(solve, batch)
        if options.get("throw", True) and is_traced(solution.status):
            solution = mask_failures(solution)
    return as_returned(solution)
