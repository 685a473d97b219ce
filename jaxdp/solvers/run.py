"""The path that every solver's call takes."""

import functools

import jax
import numpy as np

from jaxdp.arrays import as_returned, default_device, is_traced, precision_of
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.base import MDP
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.buckets import in_bucket
from jaxdp.runtime.driver import drive
from jaxdp.runtime.failure import mask_failures, raise_on_failure
from jaxdp.runtime.options import HOST_OPTIONS, Options
from jaxdp.runtime.placement import read_devices
from jaxdp.runtime.schedules import like_accelerator
from jaxdp.runtime.traced import absorbing_vmap, solve_traced
from jaxdp.runtime.watch import Watch
from jaxdp.solution import Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.derivatives import with_derivative

# Where episodes last more steps than this, a discounted model's graph may offer a shortcut.
_LONG_EPISODE = 500
# The fields that are costs if the model's rewards are.
_SIGNED = "values", "q", "gain", "gains", "history"


def run(mdp: MDP, algorithm: Algorithm, options: Options) -> Solution:
    """Solve every member of ``mdp``. Algorithms always maximise."""
    settings = arguments.settings(mdp, options)
    if (
        mdp.maybe_undiscounted
        and not is_traced(mdp._complement)
        and not np.asarray(mdp._complement).any()
    ):
        algorithm = algorithm.undiscounted() or algorithm
    solve = functools.partial(_solve, options)
    if is_traced(mdp, algorithm, settings):  # the settings only steer the way to the answer
        settings = jax.lax.stop_gradient(settings) if is_traced(settings) else settings
        solution = with_derivative(solve, mdp, Problem(algorithm, settings))
    else:
        solution = solve(mdp, Problem(algorithm, settings))
    signed = {name: mdp.signed(getattr(solution, name)) for name in _SIGNED if mdp.minimize}
    solution = solution.replace(**signed, labels=mdp.labels) if signed or mdp.labels else solution
    if options.get("throw", True) and not is_traced(solution.status):
        raise_on_failure(solution)
    return solution


def _solve(options: Options, mdp: MDP, problem: Problem) -> Solution:
    with precision_of(mdp.dtype):
        batch = Batch.of(mdp, problem)
        if batch.is_concrete:
            solution = _from_host(options, batch)
        else:
            batch = _fastest(batch, options)  # while a constant table can still be looked at
            solution = absorbing_vmap(functools.partial(_transformed, options), batch)
            if options.get("throw", True) and is_traced(solution.status):
                solution = mask_failures(solution)
    return as_returned(solution)


def _from_host(options: Options, batch: Batch) -> Solution:
    mdp, problem = batch.operands
    watch, devices = Watch(options, mdp, problem), read_devices(options.get("devices"))

    def loop(batch: Batch) -> Solution:
        solve = functools.partial(drive, watch=watch, devices=devices)
        batch = _for_loop(batch, options)
        return solve(batch) if devices else in_bucket(solve, batch)

    # JAX keeps the copy that it fetches, where reducing on the device would wait in every call.
    local = getattr(mdp._complement, "is_fully_addressable", True)
    slow = local and np.asarray(mdp._complement).max() * _LONG_EPISODE <= 1
    if slow or mdp.maybe_undiscounted or problem.settings.rtol is not None:
        from jaxdp.solvers.ordered.routing import solve_with_graph  # seldom needed, and large

        return solve_with_graph(batch, options, watch, loop)
    return loop(batch)


def _transformed(options: Options, batch: Batch) -> Solution:
    if batch.is_concrete:  # the caller's `vmap` has become a batch axis
        return _from_host(options, batch)
    for name in HOST_OPTIONS:
        if options.get(name) is not None and options.get(name) is not False:
            raise ValueError(
                f"{name} does not work under jit or vmap, where the host cannot step in; "
                "pass the model, or the whole batch, to the solver directly"
            )
    return solve_traced(_for_loop(batch, options))


def _for_loop(batch: Batch, options: Options) -> Batch:
    if batch.operands[1].settings.rtol is not None:
        raise ValueError(
            "rtol needs solve, evaluate_policy, reach_probability or shortest_path, called "
            "outside jit and vmap and without checkpoint or devices, for a model whose "
            "transitions can be listed; pass tol instead"
        )
    return _fastest(batch, options)


def _fastest(batch: Batch, options: Options) -> Batch:
    """In the storage that its device sweeps fastest."""
    mdp, problem = batch.operands
    device = (read_devices(options.get("devices")) or [default_device()])[0]
    fastest = mdp if like_accelerator(device.platform) else mdp._for_solving()
    return batch if fastest is mdp else Batch.of(fastest, problem)
