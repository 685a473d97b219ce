"""From a log to a policy whose value is guaranteed with a stated confidence."""

from typing import Unpack

import numpy as np
from scipy import sparse

from jaxdp.arrays import ArrayLike
from jaxdp.learning.experience import Experience, checked_confidence, log_rarity
from jaxdp.models.sparse import SparseMDP
from jaxdp.runtime.options import Options
from jaxdp.solvers.robust import RobustSolution, robust_value_iteration


def solve_with_confidence(
    experience: Experience,
    discount: ArrayLike,
    confidence: float = 0.95,
    *,
    reward_range: tuple[float, float],
    reward_spread: float | None = None,
    max_outcomes: int | None = None,
    episodic: bool = True,
    feasible: ArrayLike | None = None,
    terminal: ArrayLike | None = None,
    **options: Unpack[Options],
) -> RobustSolution:
    """The best policy against every model that the log cannot rule out.

    With probability at least ``confidence``, the policy's true value in every state is no worse
    than ``values``, apart from twice ``error_bound``. That requires each record to be a fresh draw
    from one unchanging MDP. Its state and action may depend on the past in any way.

    Args:
        experience: The log.
        discount: ``[...]``, below 1.
        confidence: Between 0 and 1. Half of the risk goes to rewards, and half to transitions.
        reward_range: The least and the most that any step can pay, seen or not.
        reward_spread: The most by which two rewards of the same state and action can differ.
            By default it is the width of ``reward_range``.
        max_outcomes: As in `Experience.l1_radii`.
        episodic: False promises that no step ends the episode, unless it enters a terminal state.
        feasible, terminal: Masks ``[S, A]`` and ``[S]``.
        **options: See `Options`.

    Returns:
        A `RobustSolution`, whose ``values[..., S]`` are what its ``policy[..., S]`` guarantees.

    Examples:
        >>> log = Experience(1, 1).add(0, 0, np.ones(1000), 0)
        >>> solve_with_confidence(log, 0.5, reward_range=(1, 1), episodic=False).values.round(3)
        array([2.])
    """
    risk = (1 - checked_confidence(confidence)) / 2
    if np.shape(reward_range) != (2,) or not 0 <= np.diff(reward_range)[0] < np.inf:
        raise ValueError(f"reward_range must be finite numbers (least, most), not {reward_range}")
    (low, high), visits, means = reward_range, experience.visits, experience.mean_rewards
    spread = high - low if reward_spread is None else reward_spread
    if np.ndim(spread) or not 0 <= spread < np.inf:
        raise ValueError(f"reward_spread must be one finite number of at least 0, not {spread}")
    seen = means[visits > 0]
    if len(outside := seen[~np.isclose(seen, seen.clip(low, high), 1e-6, 0)]):
        raise ValueError(f"the log has a mean reward of {outside[0]}, outside reward_range")
    if not episodic and experience.endings.any():
        raise ValueError("the log has records that ended an episode; leave out episodic=False")

    # Hoeffding's inequality, on one side.
    margin = spread * np.sqrt(log_rarity(visits, risk) / (2 * np.maximum(visits, 1)))
    margin = np.where(visits > 0, margin, np.inf)
    rewards = (means + margin if experience.minimize else means - margin).clip(low, high)
    model = SparseMDP.from_scipy(
        _frequencies(experience),
        rewards,
        discount,
        feasible=feasible,
        terminal=terminal,
        episodic=episodic,
        minimize=experience.minimize,
    )
    radii = experience.l1_radii(1 - risk, max_outcomes=max_outcomes)
    radii = radii[(None,) * len(model.batch_shape)]
    return robust_value_iteration(
        model.with_labels(experience.labels), l1=radii, unseen=True, **options
    )


def _frequencies(experience: Experience) -> sparse.csr_array:
    """A pair that was never tried leads to state 0, from where its radius reaches every row."""
    visits, counts = experience.visits.ravel(), experience.transitions
    untried = np.flatnonzero(visits == 0)
    counts += sparse.csr_array((np.ones_like(untried), (untried, 0 * untried)), counts.shape)
    chances = counts.data / np.repeat(np.maximum(visits, 1), np.diff(counts.indptr))
    return sparse.csr_array((chances, counts.indices, counts.indptr), counts.shape)
