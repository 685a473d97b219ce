"""What a user could write for tables in numba or PyTorch. Each is optional.

They take ``(successors, probabilities, rewards)`` with the axes ``[B, S, A, K]`` and ``[B, S, A]``.
B is 1 for what all members share, and ``successors`` is None for dense rows. Solves stop when the
span of the change proves the tolerance.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

POLICY_SWEEPS, SWEEPS_PER_TEST = 10, 8


@functools.cache
def _numba_kernels() -> tuple[Callable, Callable, Callable]:
    import numba

    @numba.njit(fastmath=True, inline="always")
    def expected(successors, chances, values, state, action):
        total = values.dtype.type(0)
        if len(successors):
            for k in range(chances.shape[2]):
                total += chances[state, action, k] * values[successors[state, action, k]]
        else:
            for k in range(len(values)):
                total += chances[state, action, k] * values[k]
        return total

    def improve(successors, chances, rewards, discount, values, new, policy):
        for s in numba.prange(len(values)):
            best, chosen = -np.inf, 0
            for a in range(rewards.shape[1]):
                q = rewards[s, a] + discount * expected(successors, chances, values, s, a)
                if q > best:
                    best, chosen = q, a
            new[s], policy[s] = best, chosen

    def follow(successors, chances, rewards, discount, values, new, policy):
        for s in numba.prange(len(values)):
            future = expected(successors, chances, values, s, policy[s])
            new[s] = rewards[s, policy[s]] + discount * future

    def solver(parallel):
        improving, following = (numba.njit(f, parallel=parallel) for f in (improve, follow))

        @numba.njit
        def solve(successors, chances, rewards, discount, tol):
            values, new = np.zeros(len(rewards), rewards.dtype), np.empty_like(rewards[:, 0])
            policy, horizon = np.empty(len(rewards), np.int32), discount / (1 - discount)
            while True:
                improving(successors, chances, rewards, discount, values, new, policy)
                change = new - values
                low, high = horizon * change.min(), horizon * change.max()
                if high - low <= 2 * tol:
                    return new + (low + high) / 2
                values, new = new, values
                for _ in range(POLICY_SWEEPS):
                    following(successors, chances, rewards, discount, values, new, policy)
                    values, new = new, values

        return improving, solve

    (sweep, solve_one), (_, solve_serially) = solver(True), solver(False)

    @numba.njit(parallel=True)
    def solve_each(successors, chances, rewards, discount, tol):
        values = np.empty(rewards.shape[:2])
        for member in numba.prange(len(rewards)):
            b = np.int64(member)
            rows = successors[b % len(successors)], chances[b % len(chances)]
            values[b] = solve_serially(rows[0], rows[1], rewards[b], discount, tol)
        return values

    return sweep, solve_one, solve_each


def _for_numba(successors: Any, *others: Any) -> list[np.ndarray]:
    """Always contiguous and read-only, so that each kernel is compiled once for a precision."""
    successors = np.zeros((1, 0, 0, 0), np.int32) if successors is None else successors
    tables = [np.ascontiguousarray(table).view() for table in (successors, *others)]
    for table in tables:
        table.flags.writeable = False
    return tables


def numba_sweep(tables: tuple, discount: float, values: Any) -> Callable[[], np.ndarray]:
    """One model's backup, with the states shared among the cores."""
    member, values = [table[0] for table in _for_numba(*tables)], np.array(values)
    new, policy = np.empty_like(values), np.empty(len(values), np.int32)

    def sweep() -> np.ndarray:
        _numba_kernels()[0](*member, discount, values, new, policy)
        return new

    return sweep


def numba_solve(tables: tuple, discount: float, tol: float) -> Callable[[], np.ndarray]:
    """Modified policy iteration. The cores share the members, or a single model's states."""
    (_, solve_one, solve_each), arrays = _numba_kernels(), _for_numba(*tables)
    if len(arrays[-1]) > 1:
        return functools.partial(solve_each, *arrays, discount, tol)
    return functools.partial(solve_one, *(table[0] for table in arrays), discount, tol)


def _torch_backup(tables: tuple, discount: float) -> Callable:
    """``[B, S] -> [B, S]``, on the memory of JAX's arrays."""
    import torch

    successors, chances, rewards = (None if x is None else torch.from_dlpack(x) for x in tables)
    rows = chances.flatten(1, 2)
    if successors is not None:  # one model; this is cuSPARSE on a GPU
        starts = torch.arange(0, rows.numel() + 1, rows.shape[2]).to(successors)
        shape = rows.shape[1], rewards.shape[1]
        parts = starts, successors.ravel(), rows.ravel()
        rows = torch.sparse_csr_tensor(*parts, shape, check_invariants=False)

    def backup(values: Any) -> Any:
        if successors is not None:
            future = rows @ values[0]
        else:
            future = values @ rows[0].T if len(rows) == 1 else rows @ values[..., None]
        return torch.add(rewards, future.reshape(rewards.shape), alpha=discount).amax(-1)

    return backup


def torch_sweep(tables: tuple, discount: float, values: Any) -> Callable[[], Any]:
    import torch

    backup, values = _torch_backup(tables, discount), torch.from_dlpack(values)[None]
    return lambda: backup(values)[0, :8].cpu()  # reading part of the result waits for all of it


def torch_solve(tables: tuple, discount: float, tol: float) -> Callable[[], np.ndarray]:
    """Value iteration on all members at once."""
    import torch

    backup, horizon = _torch_backup(tables, discount), discount / (1 - discount)

    def solve() -> np.ndarray:
        values = torch.from_dlpack(tables[-1]).amax(-1)
        while True:
            for _ in range(SWEEPS_PER_TEST):
                values, last = backup(values), values
            low, high = (horizon * (values - last)).aminmax(dim=-1, keepdim=True)
            if (high - low).max() <= 2 * tol:
                return (values + (low + high) / 2).cpu().numpy()

    return solve
