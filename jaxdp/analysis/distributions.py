"""Where a policy spends its time."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.analysis.arguments import is_sound, read_start, start_axes
from jaxdp.arrays import Array, is_traced, namespace, on_cpu, precision_of
from jaxdp.axes import axes, pytree, static
from jaxdp.chains.chain import Chain
from jaxdp.chains.linear import run_if
from jaxdp.chains.visits import discounted_visits, long_run
from jaxdp.models.base import MDP
from jaxdp.models.validation import describe_member, first
from jaxdp.runtime.failure import UnconvergedResult
from jaxdp.runtime.members import map_members
from jaxdp.solvers import arguments
from jaxdp.transitions.interface import cast
from jaxdp.transitions.process import is_stochastic


def occupancy(
    mdp: MDP,
    policy: Any,
    start: Any,
    *,
    per_action: bool = False,
    tol: Any = 1e-6,
    max_iterations: Any = 100_000,
) -> Array:
    """Expected discounted visits Σ γᵗ P(sₜ = s): ``[..., S]``, or ``[..., S, A]`` per action.

    The per-action visits times the expected rewards sum to the policy's value at the start.
    Terminal states count 0, and at γ = 1 a state that is visited for ever counts ``inf``.

    Args:
        policy: integer actions ``[..., S]`` or probabilities ``[..., S, A]``.
        start: an integer state ``[...]`` or a distribution of floats ``[..., S]``.
        tol: the summed error to accept, as a share of all visits. A miss raises
            `ConvergenceError`, or gives NaN under ``jit``. Up to 2,048 states the answer is exact.
        max_iterations: the most sweeps for one linear system.
    """
    return _run(_Occupancy(per_action), mdp, policy, read_start(mdp, start), tol, max_iterations)


def stationary_distribution(
    mdp: MDP, policy: Any, start: Any = None, *, tol: Any = 1e-6, max_iterations: Any = 100_000
) -> Array:
    """The long-run share of time in each state, ``[..., S]``. The discount plays no part.

    Without ``start`` the chain must have exactly one closed class, or this raises ``ValueError``
    (NaN under ``jit``). With it, any chain has an answer: the limit of the average distribution.
    A terminal state keeps what reaches it; what leaks from an episodic row is missing from the sum.

    The arguments are those of `occupancy`.
    """
    start = None if start is None else read_start(mdp, start)
    return _run(_stationary, mdp, policy, start, tol, max_iterations)


class _Result(NamedTuple):
    weights: Array
    error: Array  # relative to the total; NaN for invalid input
    # Where the answer has to be unique: the number of closed classes, and states of two of them.
    classes: Array = np.array([1, 0, 0], np.int32)


def _run(
    function: Callable, mdp: MDP, policy: Any, start: Array | None, tol: Any, max_iterations: Any
) -> Array:
    policy, tol = arguments.policy(mdp, "policy", policy), arguments.positive(mdp, "tol", tol)
    task = _Member(
        policy, start, tol, arguments.count("max_iterations", max_iterations, 1), function
    )
    with precision_of(mdp.dtype):
        fastest = mdp.fastest_form() if on_cpu() else mdp
    result = map_members(task, fastest, differentiable=False)
    with precision_of(mdp.dtype):
        failed = ~(result.error <= tol)
        if is_traced(result):
            failed |= result.classes[..., 0] != 1
            spread = failed.reshape(failed.shape + (1,) * (result.weights.ndim - failed.ndim))
            return namespace(result.weights).where(spread, np.nan, result.weights)
    _check_unique(np.asarray(result.classes))
    if (index := first(np.asarray(failed))) is not None:
        raise UnconvergedResult(
            result.weights,
            f"the distribution{describe_member(index)} has an error bound of "
            f"{np.asarray(result.error)[index]:.3g}, above tol: the chain mixes too slowly. "
            "Raise max_iterations or tol; the last iterate is in .solution.",
        )
    return result.weights


def _check_unique(classes: np.ndarray) -> None:
    if (index := first(classes[..., 0] != 1)) is None:
        return
    count, one, other = classes[index]
    if count == 0:
        raise ValueError(
            f"the chain{describe_member(index)} has no stationary distribution, because every "
            "episode ends; jaxdp.occupancy counts the visits until then"
        )
    raise ValueError(
        f"the chain{describe_member(index)} has {count} closed classes, such as those of states "
        f"{one} and {other}, so the long run depends on where it begins; pass start"
    )


@pytree
class _Member:
    """``function(chain, ...)`` in float64, for arguments and results in the model's precision."""

    policy: Array = axes(arguments.policy_axes)
    start: Array | None = axes(start_axes)
    tol: Array
    max_iterations: Array
    function: Callable[..., _Result] = static()

    def __call__(self, mdp: MDP) -> _Result:
        start = self.start
        with jax.enable_x64(True):
            chain = Chain(mdp.widened().process(), cast(self.policy, np.float64))
            sound = is_sound(mdp, start) & chain.sound
            if start is not None:
                start = (start if start.ndim else start == chain.process.states()).astype(float)
                start /= start.sum()
            tol, limit = self.tol.astype(float), self.max_iterations
            weights, error, classes = self.function(mdp, chain, start, tol, limit * sound)
            error = jnp.where(sound, error, np.nan)
            return _Result(weights.astype(mdp.dtype), error.astype(mdp.dtype), classes)


@dataclasses.dataclass(frozen=True)
class _Occupancy:
    per_action: bool

    def __call__(self, mdp: MDP, chain: Chain, start: Array, tol: Array, limit: Array) -> _Result:
        counted, endless = ~chain.terminal, jnp.zeros(chain.size, bool)
        if mdp.maybe_undiscounted:

            def find_endless(_: Array) -> Array:
                return chain.classes().recurrent & counted

            undiscounted = chain.process.constants.complement == 0
            endless = run_if(undiscounted, find_endless, endless)
            reached = run_if(undiscounted, chain.reachable_from, (start > 0) | ~undiscounted)
            counted, endless = counted & reached & ~endless, endless & reached
        visits, error = discounted_visits(chain, start, counted, tol, limit)
        error /= jnp.maximum(1, visits.sum())
        visits = jnp.where(endless, np.inf, visits)
        if self.per_action:
            policy = chain.policy
            one_hot = policy[..., None] == np.arange(mdp.num_actions)
            chances = chain.pairs.to_table(policy, 0) if is_stochastic(policy) else one_hot
            visits = jnp.where(chances > 0, chances * visits[:, None], 0)
        return _Result(visits, error)


def _stationary(mdp: MDP, chain: Chain, start: Array | None, tol: Array, limit: Array) -> _Result:
    classes = chain.classes()
    if start is not None:
        return _Result(*long_run(chain, classes, start, tol, limit))
    states = chain.process.states()
    heads = classes.recurrent & (classes.names == states)
    count = heads.sum(dtype=np.int32)
    examples = jnp.where(heads, states, chain.size).min(), jnp.where(heads, states, 0).max()
    shares, error = long_run(chain, classes, heads.astype(float), tol, limit * (count == 1))
    return _Result(shares, error, jnp.stack([count, *examples]))
