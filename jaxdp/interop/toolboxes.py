"""Models from the objects and array layouts of QuantEcon and pymdptoolbox."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from jaxdp.arrays import ArrayLike, as_array
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.labels import Labels


def from_quantecon(
    ddp: Any,
    *,
    terminal: ArrayLike | None = None,
    feasible: ArrayLike | None = None,
    episodic: bool = False,
    normalize: bool = False,
    minimize: bool = False,
) -> DenseMDP | SparseMDP:
    """The model of a ``quantecon.markov.DiscreteDP``, with the same state and action numbers.

    The product form, ``R[S, A]`` and ``Q[S, A, S]``, gives a dense model. The form with L
    state-action pairs, ``R[L]`` and ``Q[L, S]``, gives a sparse one in which the pairs that are
    not listed are infeasible. ``state_values`` and ``action_values`` become the model's labels.

    As in QuantEcon, -inf in ``R`` forbids an action, even if ``minimize`` says that it holds costs.

    Args:
        ddp: the ``DiscreteDP``, or anything with its ``R``, ``Q`` and ``beta``.
        terminal, feasible, episodic, normalize, minimize: as in `DenseMDP`.

    Returns:
        The same model, dense or sparse.

    Examples:
        >>> from types import SimpleNamespace as DiscreteDP
        >>> from_quantecon(DiscreteDP(R=np.ones((1, 2)), Q=np.ones((1, 2, 1)), beta=0.9))
        DenseMDP(states=1, actions=2, discount=0.9, float64)
    """
    if not all(hasattr(ddp, name) for name in ("R", "Q", "beta")):
        raise TypeError(f"expected a quantecon.markov.DiscreteDP, not {type(ddp).__name__}")
    options: dict[str, Any] = {"terminal": terminal, "feasible": feasible, "episodic": episodic}
    options |= {"normalize": normalize, "minimize": minimize}
    rewards = np.where(np.isneginf(ddp.R), np.inf, ddp.R) if minimize else ddp.R
    model: DenseMDP | SparseMDP
    if getattr(ddp, "s_indices", None) is None:
        model = DenseMDP(ddp.Q, rewards, ddp.beta, **options)
    else:
        pairs = {"states": ddp.s_indices, "actions": ddp.a_indices}
        model = SparseMDP.from_scipy(csr_array(ddp.Q), rewards, ddp.beta, **pairs, **options)
    states = _names(getattr(ddp, "state_values", None), model.num_states)
    actions = _names(getattr(ddp, "action_values", None), model.num_actions)
    if states is None and actions is None:
        return model
    return model.with_labels(
        Labels(states or range(model.num_states), actions or range(model.num_actions))
    )


def _names(values: np.ndarray | None, count: int) -> list | None:
    """None unless the values tell all states, or all actions, apart."""
    if values is None:
        return None
    names = values[:count].tolist()
    if values.ndim > 1:
        names = list(map(tuple, values[:count].reshape(count, -1).tolist()))
    return names if len(set(names)) == count else None


def from_mdptoolbox(
    transitions: Any,
    rewards: Any,
    discount: ArrayLike,
    *,
    terminal: ArrayLike | None = None,
    feasible: ArrayLike | None = None,
    episodic: bool = False,
    normalize: bool = False,
    minimize: bool = False,
) -> DenseMDP | SparseMDP:
    """The model of pymdptoolbox's ``(P, R)``. It is sparse if one of the matrices in ``P`` is.

    Args:
        transitions: ``[A, S, S]``, or a sequence of A matrices ``(S, S)``, dense or sparse.
        rewards: ``[S]``, ``[S, A]``, ``[A, S, S]``, or a sequence of A matrices ``(S, S)``; any
            matrix may be sparse.
        discount: ``[...]``.
        terminal, feasible, episodic, normalize, minimize: as in `DenseMDP`; ``feasible`` is
            ``[S, A]``.

    Returns:
        The same model, with the state first and the action second.

    Examples:
        >>> from_mdptoolbox([[[0, 1], [1, 0]]], [[0], [2]], 0.9)
        DenseMDP(states=2, actions=1, discount=0.9, float64)
    """
    matrices = _matrices("transitions", transitions)
    if matrices is None or {matrix.shape for matrix in matrices} != {matrices[0].shape[:1] * 2}:
        raise ValueError(
            "transitions must be [A, S, S] or a sequence of A square matrices of one size; "
            "for [S, A, S], use DenseMDP"
        )
    shape = size, count = matrices[0].shape[0], len(matrices)
    payments = _matrices("rewards", rewards)
    if payments is None:
        rewards = as_array("rewards", rewards.toarray() if issparse(rewards) else rewards)
        found = [rewards.shape]
    else:
        found = [(len(payments), *matrix.shape) for matrix in payments]
    for wrong in set(found) - {(size,), shape, (count, size, size)}:
        raise ValueError(
            f"rewards has shape {wrong}, but must be [S] = [{size}], [S, A] = {list(shape)} "
            f"or [A, S, S] = {[count, size, size]}"
        )

    options: dict[str, Any] = {"terminal": terminal, "feasible": feasible, "episodic": episodic}
    options |= {"normalize": normalize, "minimize": minimize}
    if not any(map(issparse, matrices)):
        table = np.stack(matrices, axis=1)
        if payments is not None:
            rewards = np.stack([x.toarray() if issparse(x) else x for x in payments], axis=1)
        per: Any = ("state", "action", "transition")[rewards.ndim - 1]
        return DenseMDP(table, rewards, discount, reward_per=per, **options)
    matrices = [*map(csr_array, matrices)]
    if payments is not None:
        return SparseMDP.from_scipy(matrices, [*map(csr_array, payments)], discount, **options)
    per = "state" if rewards.ndim == 1 else "action"
    return SparseMDP.from_scipy(matrices, rewards, discount, reward_per=per, **options)


def _matrices(name: str, value: Any) -> list[Any] | None:
    """The matrices of a sequence or of a three-dimensional array; None for anything else."""
    if issparse(value) or not (isinstance(value, list | tuple) or np.ndim(value) > 0):
        return None
    if not len(value) or not (issparse(value[0]) or np.ndim(value[0]) == 2):
        return None
    return [matrix if issparse(matrix) else as_array(name, matrix) for matrix in value]
