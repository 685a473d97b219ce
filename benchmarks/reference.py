"""The right answer to a case, from NumPy and SciPy alone."""

import numpy as np
import scipy.sparse

from benchmarks.cases import Case

# The reference's own error, as a share of the tolerance that it judges.
ACCURACY = 0.1


class Operator:
    """The Bellman operator of all of a case's members at once, on values `[members, S]`."""

    def __init__(self, case: Case) -> None:
        case = case.tabulated().astype(np.float64)
        members, (states, actions) = case.num_members, case.rewards.shape[-2:]
        self.rewards = np.broadcast_to(case.rewards, (members, states, actions))
        self.discount = np.broadcast_to(case.discount, members)[:, None]
        if case.transitions is not None and members == 1:
            self.matrix = case.transitions.reshape(-1, states)
        else:
            rows = case.csr(merge=False)
            if case.shares_dynamics:
                rows = scipy.sparse.vstack([rows] * members, "csr")
            # Shifting each member's columns makes one block-diagonal matrix.
            entries = np.diff(rows.indptr[:: states * actions])
            shift = np.repeat(np.arange(members, dtype=rows.indices.dtype) * states, entries)
            self.matrix = scipy.sparse.csr_array(
                (rows.data, rows.indices + shift, rows.indptr), (rows.shape[0], members * states)
            )
        # Rows that were rounded to float32 count as summing to 1.
        self.scale = 1 / (self.matrix @ np.ones(members * states)).reshape(self.rewards.shape)

    def q_values(self, values: np.ndarray) -> np.ndarray:
        expected = (self.matrix @ values.ravel()).reshape(self.rewards.shape)
        return self.rewards + self.discount[..., None] * self.scale * expected

    def follow(self, policy: np.ndarray, values: np.ndarray, sweeps: int) -> np.ndarray:
        rows = np.arange(policy.size) * self.rewards.shape[-1] + policy.ravel()
        matrix, rewards = self.matrix[rows], self.rewards.ravel()[rows].reshape(values.shape)
        factor = self.discount * self.scale.ravel()[rows].reshape(values.shape)
        for _ in range(sweeps):
            values = rewards + factor * (matrix @ values.ravel()).reshape(values.shape)
        return values


def estimate(case: Case, operator: Operator, values: np.ndarray, backed_up: np.ndarray) -> tuple:
    """The best answer that one backup supports, and a bound on its error."""
    change = backed_up - values
    low, high = change.min(-1, keepdims=True), change.max(-1, keepdims=True)
    if case.criterion == "average":
        return (low + high) / 2, (high - low).max() / 2
    if case.criterion == "total":
        # Each step costs at least `cheapest`, so the values also bound the number of steps left.
        cheapest, residual = -operator.rewards[:, ~case.terminal].max(), abs(change).max()
        bound = residual * abs(values).max() / (cheapest - residual)
        return values, bound if residual < cheapest else np.inf
    future = operator.discount / (1 - operator.discount)
    return backed_up + future * (low + high) / 2, (future * (high - low)).max() / 2


def corrected(case: Case, values: np.ndarray) -> np.ndarray:
    """The answer from values that are right up to a constant: v*, or else the gain."""
    operator = Operator(case)
    return estimate(case, operator, values, operator.q_values(values).max(-1))[0]


def reference(case: Case, start: np.ndarray) -> np.ndarray:
    """Values `[members, S]`, or gains `[members, 1]`, proved to `ACCURACY * case.tol`.

    `start` is a guess at the values. A good one needs only one backup, and none can change the
    result.
    """
    operator = Operator(case)
    values = np.zeros(operator.rewards.shape[:2])
    if case.criterion == "finite":
        for _ in range(case.horizon):
            values = operator.q_values(values).max(-1)
        return values

    values += np.nan_to_num(np.reshape(start, values.shape))
    if case.terminal is not None:
        values = np.where(case.terminal, 0, values)
    for attempt in range(1, 2000):
        q_values = operator.q_values(values)
        backed_up = q_values.max(-1)
        answer, bound = estimate(case, operator, values, backed_up)
        if bound <= ACCURACY * case.tol:
            return answer
        values = operator.follow(q_values.argmax(-1), backed_up, min(4 * attempt, 100))
    raise RuntimeError(f"the reference solution stopped at an error of {bound:.1e}")


def judge(case: Case, answer: np.ndarray, truth: np.ndarray) -> dict:
    """The error of an answer for the leading members, and whether it is within tolerance."""
    answer = np.reshape(answer, (-1, *truth.shape[1:]))
    error = float(abs(answer - truth[: len(answer)]).max())
    return {"error": error, "correct": error <= (1 + ACCURACY) * case.tol}
