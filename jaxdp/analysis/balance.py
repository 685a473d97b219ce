"""Weights on states that balance what flows in and out, x = F(x), and their derivatives.

F is affine, so the tangent solves one more linear system: (I - F') dx = dF.
"""

import abc
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.analysis.arguments import is_sound, start_axes
from jaxdp.arrays import Array
from jaxdp.axes import axes, pytree, static
from jaxdp.chains import visits
from jaxdp.chains.chain import Chain, Classes
from jaxdp.chains.linear import run_if
from jaxdp.chains.sensitivity import solve_balance
from jaxdp.models.base import MDP
from jaxdp.solvers.derivatives import (
    ACCURACY,
    LinearSystem,
    Perturbation,
    on_members,
    solve_implicitly,
    zero_unless,
)
from jaxdp.solvers.stages import policy_axes
from jaxdp.transitions.interface import Operator, cast
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import contract

# The roles of states that are in no closed class.
TRANSIENT, IGNORED = np.int32(-1), np.int32(-2)
_UNIQUE = np.array([1, 0, 0], np.int32)


@pytree
class Found:
    """A solution x, with the error and the classes that say whether it can be used."""

    weights: Array = axes("S")  # the x
    roles: Array = axes("S")  # the name of a closed class, `TRANSIENT` or `IGNORED`
    error: Any = None  # relative to the total; NaN for invalid input
    # Where the answer has to be unique: the number of closed classes, and states of two of them.
    classes: Any = None
    answer: Any = None


@pytree
class Balance(abc.ABC):
    """A task that works in float64, for arguments and results in the model's precision."""

    policy: Array = axes(policy_axes)
    start: Array | None = axes(start_axes)
    tol: Array
    max_iterations: Array
    #: False leaves out the methods that a large chain seldom needs, and so compiles sooner.
    thorough: bool = static()

    @abc.abstractmethod
    def find(self, mdp: MDP, chain: Chain, start: Array | None, limit: Array) -> Found: ...

    @abc.abstractmethod
    def flow(self, chain: Chain, push: Operator, at: Found, start: Array, x: Array) -> Array:
        """F(x), given x ↦ Pᵀ x, for a derivative ``at`` a solution."""

    @abc.abstractmethod
    def answer(self, chain: Chain, roles: Array, x: Array) -> Array: ...

    def first_weights(self, chain: Chain) -> Array:
        """``[S]``. Without a start, any distribution will do."""
        start, dtype = np.int32(0) if self.start is None else self.start, chain.process.dtype
        return (start if start.ndim else start == chain.process.states()).astype(dtype)

    def __call__(self, mdp: MDP) -> Found:
        with jax.enable_x64(True):
            chain = Chain(mdp.widened().process(), cast(self.policy, np.float64))
            sound, start = is_sound(mdp, self.start) & chain.sound, self.first_weights(chain)
            start = None if self.start is None else start / start.sum()
            found = cast(self, np.float64).find(mdp, chain, start, self.max_iterations * sound)
            answer = self.answer(chain, found.roles, found.weights)
            error = jnp.where(sound, found.error, np.nan)
            return cast(dataclasses.replace(found, error=error, answer=answer), mdp.dtype)


@pytree
class Occupancy(Balance):
    """x = start + γ Pᵀ x."""

    per_action: bool = static()

    def find(self, mdp: MDP, chain: Chain, start: Array | None, limit: Array) -> Found:
        assert start is not None
        live, endless = ~chain.terminal, jnp.zeros(chain.size, bool)
        reached = ~endless
        if mdp.maybe_undiscounted:
            undiscounted = chain.process.constants.complement == 0
            endless = run_if(undiscounted, lambda _: chain.classes().recurrent & live, endless)
            reached = run_if(undiscounted, chain.reachable_from, (start > 0) | ~undiscounted)
        counted = live & reached & ~endless
        eliminate = functools.partial(visits.visits_by_elimination, chain, start, counted)
        if visits.always_eliminates(chain):
            x, error = eliminate()
        else:
            x, error = visits.visits_by_iteration(chain, start, counted, self.tol, limit)
            if self.thorough and chain.process.fits_densely:
                x, error = run_if(~(error <= self.tol), lambda _: eliminate(), (x, error))
        roles = jnp.where(live & ~endless, TRANSIENT, IGNORED)
        return Found(jnp.where(endless & reached, np.inf, x), roles, error, _UNIQUE)

    def flow(self, chain: Chain, push: Operator, at: Found, start: Array, x: Array) -> Array:
        counted, discount = at.roles == TRANSIENT, chain.process.constants.discount
        return jnp.where(counted, start + discount * push(jnp.where(counted, x, 0)), 0)

    def answer(self, chain: Chain, roles: Array, x: Array) -> Array:
        return chain.per_action(x) if self.per_action else x


@pytree
class Stationary(Balance):
    """x = Pᵀ x within each closed class, whose total is what arrives from the transient states.

    If all weight ends up in one class, every state counts as part of it. The derivative then also
    holds for a probability that rises from 0.
    """

    def find(self, mdp: MDP, chain: Chain, start: Array | None, limit: Array) -> Found:
        if visits.always_eliminates(chain):
            return self._by_classes(chain, start, limit)
        shares, error = visits.long_run_if_unique(chain, self.tol, limit)
        found = Found(shares, jnp.zeros(chain.size, np.int32), error, jnp.asarray(_UNIQUE))
        if not self.thorough:
            return found
        return run_if(~(error <= self.tol), lambda _: self._by_classes(chain, start, limit), found)

    def _by_classes(self, chain: Chain, start: Array | None, limit: Array) -> Found:
        classes, states = chain.classes(), chain.process.states()
        heads = classes.recurrent & (classes.names == states)
        count, summary = heads.sum(dtype=np.int32), jnp.asarray(_UNIQUE)
        single = (count == 1) & ~chain.leaks.any()
        if start is None:
            examples = jnp.where(heads, states, chain.size).min(), jnp.where(heads, states, 0).max()
            start, summary, single = heads.astype(float), jnp.stack([count, *examples]), count == 1
            limit *= single
        x, error = visits.long_run(chain, classes, start, self.tol, limit)
        roles = jnp.where(single, 0, jnp.where(classes.recurrent, classes.names, TRANSIENT))
        return Found(jnp.where(single & ~classes.recurrent, 0, x), roles, error, summary)

    def flow(self, chain: Chain, push: Operator, at: Found, start: Array, x: Array) -> Array:
        roles = at.roles
        classes = Classes(roles >= 0, None if self.start is None else jnp.maximum(roles, 0))
        settled = jnp.where(classes.recurrent, x, 0)
        arrivals = start if self.start is None else start + push(x - settled)
        # Any way to share out what a class lacks would do. This one keeps the adjoint small.
        shares = at.weights.astype(x.dtype)
        shares = jnp.where(classes.total(shares) > 0, shares, 1)
        shares /= jnp.where(classes.recurrent, classes.total(shares), 1)
        missing = classes.total(arrivals - settled) * shares
        return jnp.where(classes.recurrent, push(settled) + missing, arrivals)

    def answer(self, chain: Chain, roles: Array, x: Array) -> Array:
        return jnp.where(roles >= 0, x, 0)


def is_met(found: Found, tol: Array) -> Array:
    return (found.error <= tol) & (found.classes[..., 0] == 1)


def tangents(change: Perturbation, found: Found) -> dict[str, Array]:
    roles, sound = found.roles, is_met(found, change.task.tol)
    weights = zero_unless(sound, jnp.where(roles == IGNORED, 0, found.weights))
    at = Found(lax.stop_gradient(weights), roles)

    def flow(mdp: MDP, task: Balance) -> Array:
        return on_members(_Equation(task, at).flow, mdp, weights)

    def answer(mdp: MDP, task: Balance, x: Array) -> Array:
        return on_members(_Equation(task, at).answer, mdp, x)

    moved = solve_implicitly(change, _Equation(change.task, at), change.tangent_of(flow), sound)
    return {"weights": moved, "answer": change.tangent_of(answer, (weights, moved))}


@pytree
class _Equation(LinearSystem):
    """One member's x = F(x), whose matrix is I - F'."""

    task: Balance
    at: Found

    def answer(self, mdp: MDP, x: Array) -> Array:
        chain = Chain(mdp.differentiable_process(), self.task.policy)
        return self.task.answer(chain, self.at.roles, x)

    def flow(self, mdp: MDP, x: Array) -> Array:
        chain = Chain(mdp.differentiable_process(), self.task.policy)
        return self.task.flow(chain, chain.push, self.at, self.task.first_weights(chain), x)

    def _linear_flow(self, chain: Chain, push: Operator, x: Array) -> Array:
        return self.task.flow(chain, push, self.at, jnp.zeros_like(x), x)

    def product(self, mdp: MDP, x: Array) -> Array:
        chain = Chain(mdp.differentiable_process(), self.task.policy)
        return x - self._linear_flow(chain, chain.push, x)

    def solve(self, process: Process, rhs: Array, transposed: bool) -> Array:
        chain = Chain(process, self.task.policy)
        flow = functools.partial(self._linear_flow, chain)

        def matrix() -> Array:
            push = functools.partial(contract, "st,s->t", chain.matrix())
            return jax.vmap(functools.partial(flow, push))(jnp.eye(chain.size)).T

        direct = matrix if chain.process.fits_densely else None
        accuracy = jnp.minimum(self.task.tol, ACCURACY)
        return solve_balance(functools.partial(flow, chain.push), direct, rhs, accuracy, transposed)
