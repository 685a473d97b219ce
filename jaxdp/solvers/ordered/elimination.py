"""Expected totals in a sparse Markov chain, by eliminating states without ever subtracting.

A state's chance of leaving is the sum of its ways out (Grassmann, Taksar and Heyman, 1985), so
totals have a small relative error however long an episode lasts. Each round removes many states
that are not neighbours. What remains is factorised if it is small, and else left to BiCGSTAB.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdp.chains.components import Work, owners_of, pointers, sparse

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_FEW, _DENSE = 120, 1000  # states: below the first a round never pays, above the second a matrix


class Round(NamedTuple):
    leaving: np.ndarray  # [n]: what each row was divided by
    gone: np.ndarray  # [n]: a mask
    kept: np.ndarray  # [k]: the numbers of the others
    rows: csr_array  # [k, n]: their moves
    onward: csr_array  # [n, k]: the first kept state that each state comes to


@dataclasses.dataclass
class Factors:
    rounds: list[Round]
    moves: csr_array  # among the states that remain
    leaving: np.ndarray
    triangles: np.ndarray | None  # the LU factors of I - moves, if it is small
    accuracy: float  # a total is off by at most this share of the total of absolute rewards

    def total(self, rewards: np.ndarray, guess: np.ndarray, noise: Callable) -> Work[np.ndarray]:
        """The expected sums of ``rewards[n]``.

        An iteration starts from ``guess``, and may leave ``noise(totals, states)`` as residuals.
        """
        from scipy.linalg import lu_solve

        passed, states = [], np.arange(len(rewards))
        for step in self.rounds:
            rewards = rewards / step.leaving
            passed.append(np.where(step.gone, rewards, 0))
            rewards = rewards.take(step.kept) + step.rows @ passed[-1]
            states = states.take(step.kept)
        rewards = rewards / self.leaving
        if self.triangles is None:
            tolerated = functools.partial(noise, states=states)
            totals = yield from _iterate(self.moves, rewards, guess.take(states), tolerated)
        else:
            totals = lu_solve((self.triangles, np.arange(len(states))), rewards, check_finite=False)
        for step, own in zip(self.rounds[::-1], passed[::-1], strict=True):
            totals = own + step.onward @ totals
        return totals


def factorise(moves: csr_array, exits: np.ndarray) -> Work[Factors]:
    """For a chain that ends, from the weights of its ``moves[n, n]`` and its ``exits[n]``."""
    rounds, random, budget = [], np.random.default_rng(0), 1.5 * moves.nnz + 100_000
    accuracy = 0.0
    while True:
        size, tails = len(exits), owners_of(moves.indptr)
        away = moves.indices != tails
        tails, heads, weights = tails[away], moves.indices[away], moves.data[away]
        leaving, out = exits + np.bincount(tails, weights, size), np.bincount(tails, minlength=size)
        moves = sparse(weights / leaving.take(tails), heads, pointers(out), size)
        exits = exits / leaving
        accuracy += size * _perturbation(4 * out.max(initial=0) + 8, moves.data, exits)
        if size <= _FEW or moves.nnz > (budget if size > _DENSE else size**2 / 32):
            break
        into = np.bincount(heads, minlength=size)
        gone = _independent(tails, heads, out * into - out - into + random.random(size))
        kept = np.flatnonzero(~gone)
        if len(kept) > size * 31 / 32:
            break
        step = Round(leaving, gone, kept, moves[kept], _onward(moves, gone, kept, tails))
        moves, exits = step.rows @ step.onward, exits.take(kept) + step.rows @ (exits * gone)
        rounds.append(step)
        yield
    if size > _DENSE:
        return Factors(rounds, moves, leaving, None, np.inf)
    table = _triangles(moves, exits)
    accuracy += size**2 * _perturbation(2 * size + 8, abs(table))
    return Factors(rounds, moves, leaving, table[:, :size], np.expm1(accuracy))


def _onward(moves: csr_array, gone: np.ndarray, kept: np.ndarray, tails: np.ndarray) -> csr_array:
    starts, entries = pointers(np.where(gone, np.diff(moves.indptr), 1)), gone.take(tails)
    own, numbers = np.ones(starts[-1], bool), np.cumsum(~gone, dtype=np.int32) - 1
    own[starts.take(kept)] = False
    weights, heads = np.ones(starts[-1]), np.empty(starts[-1], np.int32)
    heads[starts.take(kept)] = np.arange(len(kept))
    own, entries = np.flatnonzero(own), np.flatnonzero(entries)
    weights[own], heads[own] = moves.data.take(entries), numbers.take(moves.indices.take(entries))
    return sparse(weights, heads, starts, len(kept))


def _perturbation(roundings: int, *factors: np.ndarray) -> float:
    """How much a total changes, relatively, if one row's weights are rounded so many times.

    By the matrix-tree theorem, a total is a ratio of two sums of products that each take one
    weight from every row (O'Cinneide, 1993). Nothing is known if products of factors underflow.
    """
    underflows = any(((x > 0) & (x < 1e-150)).any() for x in factors)
    return np.inf if underflows else roundings * np.finfo(float).eps


def _independent(tails: np.ndarray, heads: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """States with no move between them, whose elimination adds few entries (Luby, 1986)."""
    chosen, free = np.zeros(len(fill), bool), fill <= np.median(fill[:: 1 + len(fill) // 999]) + 4
    for _ in range(3):
        rivals = np.flatnonzero(free.take(tails) & free.take(heads))
        tails, heads, new = tails.take(rivals), heads.take(rivals), free.copy()
        new[np.where(fill.take(tails) > fill.take(heads), tails, heads)] = False
        chosen |= new
        free &= ~new
        free[tails.compress(new.take(heads))] = free[heads.compress(new.take(tails))] = False
    return chosen


def _triangles(moves: csr_array, exits: np.ndarray) -> np.ndarray:
    """Crout's factorisation of ``I - moves``, whose pivots are the sums of the ways out."""
    size = len(exits)
    table, pivots = np.column_stack([moves.toarray(), exits]), np.empty(size)
    for k in range(size):
        row, column = table[k, k + 1 :], table[k + 1 :, k]
        row += table[k, :k] @ table[:k, k + 1 :]
        pivots[k] = row.sum()
        column += table[k + 1 :, :k] @ table[:k, k]
        column /= pivots[k]
    table = -table
    np.fill_diagonal(table, pivots)
    return table


def _iterate(
    moves: csr_array, rewards: np.ndarray, totals: np.ndarray, noise: Callable
) -> Work[np.ndarray]:
    """Correct ``totals`` for as long as that helps. Restarts keep each piece of work short."""
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import bicgstab

    matrix = eye_array(len(rewards), format="csr") - moves
    steps, least, futile = int(np.clip(2e8 / matrix.nnz, 20, 2000)), np.inf, 0
    while futile < 2 + 2000 // steps:
        residual, tolerated = rewards - matrix @ totals, noise(totals)
        # Without the noise of large totals, what is left of the small ones comes to the fore.
        residual[abs(residual) <= tolerated] = 0
        size = abs(residual).max()
        if not 0 < size < np.inf:
            break
        least, futile = min(size, least), 0 if size < least / 2 else futile + 1
        enough = max(1e-12, min(tolerated.mean() / size, 1e-2))
        totals = totals + size * bicgstab(matrix, residual / size, rtol=enough, maxiter=steps)[0]
        yield
    return totals
