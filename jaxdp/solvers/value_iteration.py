"""Value iteration: v ← max_a (r + γ P v).

`ValueIteration.step` is one sweep of one model. Its `backup` gets P v from the storage, which for a
dense table is the ``einsum`` of `Dense.expect`. The ``while_loop`` of `Run.advance` repeats the
step, and `schedules.together` is the ``vmap`` over a batch.
"""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, ArrayLike
from jaxdp.axes import pytree
from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import bracket, centred, stride
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution, Status
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.solvers.undiscounted import Measured, Sweeping
from jaxdp.solvers.wrappers import with_history


def value_iteration(
    mdp: MDP,
    *,
    theta: ArrayLike | None = None,
    history: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Repeat v ← max_a (r + γ P v) until the error is proved to be within ``tol``.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        theta: Follow the textbook instead: stop when no value changes by ``theta`` or more, and
            return that plain iterate. Its error can be far larger, and the bound says so.
        history: Also return the plain iterates v₀ to vₖ as ``history[..., k + 1, S]``, and the
            largest change in each sweep as ``residuals[..., k]``.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of v*, and a ``policy[..., S]`` that loses
        at most twice that.

    Examples:
        >>> value_iteration(jaxdp.problems.forest()).values.round(3)
        array([26.244, 29.484, 33.484])
    """
    algorithm = sweeping(mdp, theta, options)
    if history is not None:
        algorithm = with_history(mdp, algorithm, history)
    return run(mdp, algorithm, options)


def sweeping(mdp: MDP, theta: ArrayLike | None, options: Options) -> Algorithm:
    """Sweeps that stop on the tolerance, or on ``theta`` if it is given."""
    theta = arguments.theta(mdp, theta, options)
    return ValueIteration() if theta is None else TextbookValueIteration(theta)


class Sweep(NamedTuple):
    previous: Array
    values: Array
    shift: Array


@pytree
class ValueIteration(Algorithm):
    """Stops on the span of the change, and answers with the middle of the bracket."""

    name = "value_iteration"
    fits_kernel = True

    def init(self, context: Context) -> Sweep:
        values = context.start()
        return Sweep(values, values, jnp.zeros((), values.dtype))

    def step(self, context: Context, iterate: Sweep, target: Array) -> tuple[Sweep, Progress]:
        process, shape = context.process, context.summary
        backed_up = backup(process, iterate.values)
        proof = bracket(process, shape, backed_up, backed_up - iterate.values)
        values = backed_up - (1 - stride(proof)) * (backed_up - iterate.values)
        values = centred(process, shape.closed, values, proof.level)
        return Sweep(iterate.values, values, proof.shift), context.progress(proof)

    def answer(self, context: Context, iterate: Sweep) -> dict[str, Array]:
        # Repeating the last backup is cheaper than tracking the actions in every one.
        backed_up, policy = greedy(context.process, iterate.previous)
        return {
            "values": context.process.zero_terminal(backed_up + iterate.shift),
            "policy": policy,
        }

    def undiscounted(self) -> Algorithm:
        return Sweeping()


@pytree
class TextbookValueIteration(Algorithm):
    """Stops when no value changes by ``theta`` or more, and answers with the plain iterate."""

    theta: Array

    name = "value_iteration"
    fits_kernel = True
    stops_on_tolerance = False

    def init(self, context: Context) -> Array:
        return context.start(centre=False)

    def step(self, context: Context, iterate: Array, target: Array) -> tuple[Array, Progress]:
        values = backup(context.process, iterate)
        proof = bracket(context.process, context.summary, values, values - iterate)
        delta = proof.change.magnitude
        met = delta < self.theta
        return values, context.progress(proof)._replace(
            error=proof.error + abs(proof.shift),
            # The policy comes from one more backup, which rounds again.
            rounding=3 * proof.rounding,
            scale=proof.level.magnitude,
            residual=delta,
            verdict=jnp.where(met, np.int32(Status.CONVERGED), np.int32(Status.RUNNING)),
        )

    def answer(self, context: Context, iterate: Array) -> dict[str, Array]:
        return {"values": iterate, "policy": greedy(context.process, iterate)[1]}

    def undiscounted(self) -> Algorithm:
        return Measured(self)
