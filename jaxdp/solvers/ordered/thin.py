"""Policy iteration for a discounted model whose states can be put nearly in a line.

Such a model mixes slowly, so it takes a great many sweeps, but its LU factors are small. Nothing
here is proved: the loop starts from these values.
"""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import numpy as np

from jaxdp.chains.components import Graph, owners_of
from jaxdp.loop import Problem
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.watch import Deadline, Watch
from jaxdp.solution import Solution
from jaxdp.solvers.ordered.reading import read

# The most multiplications in a factorisation: for each state, and in all, which is about a second.
_WORK_EACH, _WORK = 1000, 10**9
_BACKUPS = 16  # between two evaluations, each of which costs about as much


def solve_from_estimate(
    batch: Batch, may_sweep: bool, watch: Watch, loop: Callable[[Batch], Solution]
) -> Solution:
    """The ``loop``, from nearly its answer if every member has an estimate."""
    (mdp, problem), found = batch.operands, []
    listed = jax.tree.map(np.asarray, Batch.of(mdp.to_sparse(), problem))
    for number in range(batch.size):
        member, asked = listed.take(number).operands
        reading = read(member, getattr(asked.algorithm, "policy", None), paid=True)
        # Sweeps may need many times as long as an episode lasts.
        patience = 0.15 / float(member._complement) if may_sweep else None
        found.append(reading and _estimate(reading.graph, patience, watch.deadline))
        if found[-1] is None or (watch.deadline.passed and len(found) < batch.size):
            return loop(batch)
    values, counts = (np.reshape(x, (*batch.shape, -1)) for x in zip(*found, strict=True))
    settings = dataclasses.replace(
        problem.settings, initial_values=values[..., :-1].astype(mdp.dtype)
    )
    solution = loop(Batch.of(mdp, Problem(problem.algorithm, settings)))
    # The loop's first iteration repeats the last one here.
    counts = np.asarray(solution.iterations) + counts[..., 0].astype(np.int32) - 1
    return solution.replace(iterations=counts)


@np.errstate(all="ignore")
def _estimate(
    graph: Graph, patience: float | None, deadline: Deadline
) -> tuple[np.ndarray, int] | None:
    """The values ``[S]`` and the number of evaluations; None if sweeps are the better way.

    While the residual does not halve, news is still travelling, so ever more backups come between
    evaluations, up to ``patience`` of them. If that is None there are none, as in Howard's method.
    """
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import splu

    if (order := _narrow_order(graph)) is None:
        return None
    pairs, starts = graph.pairs_of(order)
    rows, rewards, owners = graph.moves[pairs], graph.rewards.take(pairs), owners_of(starts)
    rows.data /= np.repeat(rows @ np.ones(graph.size), np.diff(rows.indptr))
    rows, firsts = rows[:, order], starts[:-1]

    def backup(q: np.ndarray) -> np.ndarray:
        best = q.take(firsts)
        np.maximum.at(best, owners, q)
        return best

    def greedy(q: np.ndarray) -> np.ndarray:
        best = np.flatnonzero(q == backup(q).take(owners))
        return best.take(np.searchsorted(best, firsts), mode="clip")

    policy, identity = greedy(rewards), eye_array(len(order), format="csr")
    least, backups = np.inf, _BACKUPS
    for count in range(1, len(order) + 2):  # noqa: B007
        # The matrix is diagonally dominant, so it needs no pivoting, which would widen its band.
        factors = splu((identity - rows[policy]).T, "NATURAL", 0, 1, 1)
        values = factors.solve(rewards.take(policy), "T")
        q = rewards + rows @ values
        gains = backup(q) - q.take(policy)
        better = gains > 16 * np.finfo(float).eps * abs(values).max()
        if not np.isfinite(residual := gains.max()):
            return None
        if not better.any() or deadline.passed:
            break
        if patience is not None:
            least, backups = (residual, _BACKUPS) if residual < least / 2 else (least, 2 * backups)
            if backups > patience:
                return None
            for _ in itertools.takewhile(lambda _: not deadline.passed, range(backups)):
                q = rewards + rows @ backup(q)
            better = backup(q) > q.take(policy)
        policy = np.where(better, greedy(q), policy)
    everywhere = np.zeros(graph.size)
    everywhere[order] = values
    return everywhere, count


def _narrow_order(graph: Graph) -> np.ndarray | None:
    """The states that are not terminal, in an order that keeps every policy's factors small."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    live = np.flatnonzero(~graph.terminal)
    moves = graph.adjacency()[live][:, live]
    moves = (moves + moves.T).tocsr()
    order = reverse_cuthill_mckee(moves, symmetric_mode=True)
    rank = np.empty(len(live), np.int32)
    rank[order] = np.arange(len(live))
    first = rank.copy()
    np.minimum.at(first, owners_of(moves.indptr), rank.take(moves.indices))
    widths = (rank - first).astype(float)  # elimination fills nothing further from the diagonal
    return live.take(order) if widths @ widths <= min(_WORK_EACH * len(live), _WORK) else None
