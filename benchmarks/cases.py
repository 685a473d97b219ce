"""A benchmark case: plain NumPy arrays, from which jaxdp and each peer build their own model.

Peers and whole scripts load this module, so jaxdp and SciPy are imported only where they are used.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

# The number of trailing axes of each array that are not batch axes.
RANKS = {
    "transitions": 3,
    "successors": 3,
    "probabilities": 3,
    "rewards": 2,
    "terminal": 1,
    "discount": 0,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """One model, or a batch along one axis, and the error to reach.

    The dynamics are `transitions`, or `successors` and `probabilities`, or the settings of the
    `inventory` problem; only peers are given a SciPy `matrix`. Terminal states also loop and pay
    nothing, because the peers have no other way to mark them.
    """

    discount: Any
    tol: float = 1e-6
    rewards: Any = None
    transitions: Any = None
    successors: Any = None
    probabilities: Any = None
    matrix: Any = None
    inventory: dict | None = None
    inventory_dtype: Any = np.float64
    terminal: Any = None
    criterion: Literal["discounted", "finite", "average", "total"] = "discounted"
    horizon: int | None = None
    keywords: dict = field(default_factory=dict)  # more arguments of jaxdp's constructor

    @classmethod
    def of(cls, mdp: Any, **settings: Any) -> Self:
        """The arrays of a `DenseMDP` or `SparseMDP` in which every action is allowed."""
        import jaxdp

        dense = isinstance(mdp, jaxdp.DenseMDP)
        names = ["transitions"] if dense else ["successors", "probabilities"]
        arrays = {name: np.array(getattr(mdp, name), order="C") for name in [*names, "rewards"]}
        if mdp.terminal is not None and np.any(mdp.terminal):
            arrays["terminal"] = terminal = np.array(mdp.terminal)
            (states,) = terminal.nonzero()
            arrays["rewards"][states] = 0
            arrays["successors"][states] = states[:, None, None]
            arrays["probabilities"][states] = np.arange(arrays["successors"].shape[-1]) == 0
        discount = np.array(mdp.discount)  # a model repeats it for each member
        discount = discount.flat[0] if np.ptp(discount) == 0 else discount
        return cls(**arrays, discount=discount, **settings)

    def model(self) -> Any:
        """Build the jaxdp model."""
        import jaxdp

        if self.inventory is not None:
            mdp = jaxdp.problems.perishable_inventory(**self.inventory, discount=self.discount)
            if self.inventory_dtype == mdp.dtype:
                return mdp
            params = {key: np.asarray(x, self.inventory_dtype) for key, x in mdp.params.items()}
            return mdp.replace(params=params)
        keywords = {"terminal": self.terminal, **self.keywords}
        if self.transitions is not None:
            return jaxdp.DenseMDP(self.transitions, self.rewards, self.discount, **keywords)
        rows = self.successors, self.probabilities
        return jaxdp.SparseMDP(*rows, self.rewards, self.discount, **keywords)

    def solve(self, solver: Any = None) -> Any:
        """Build a new jaxdp model and solve it: what a user waits for."""
        import jaxdp

        return (solver or jaxdp.solve)(self.model(), tol=self.tol)

    @property
    def arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RANKS if getattr(self, name) is not None}

    @property
    def batched(self) -> dict[str, Any]:
        """The arrays that have a batch axis."""
        return {name: array for name, array in self.arrays.items() if np.ndim(array) > RANKS[name]}

    @property
    def num_members(self) -> int:
        return max(map(len, self.batched.values()), default=1)

    @property
    def shares_dynamics(self) -> bool:
        return self.batched.keys() <= {"rewards", "discount"}

    @property
    def probe(self) -> tuple[np.ndarray, np.ndarray]:
        """Fixed values `[S]` and a fixed policy `[S]`, for the functions that take them."""
        states, actions = self.rewards.shape[-2:]
        return np.linspace(0, 1, states, dtype=self.rewards.dtype), np.arange(states) % actions

    def member(self, index: int | slice) -> Self:
        return replace(self, **{name: array[index] for name, array in self.batched.items()})

    def astype(self, dtype: Any) -> Self:
        """The same case with its tables in another floating-point type."""
        names = ["transitions", "probabilities", "rewards", "matrix"]
        tables = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        tables = {name: table.astype(dtype, copy=False) for name, table in tables.items()}
        return replace(self, **tables, inventory_dtype=dtype)

    def tabulated(self) -> Self:
        """The same case with stored dynamics."""
        if self.inventory is None:
            return self
        table = replace(self, inventory=None, **inventory_table(**self.inventory))
        return table.astype(self.inventory_dtype)

    def csr(self, merge: bool = True) -> Any:
        """Stored dynamics, in row `s·A + a`; a batch's blocks are stacked.

        `merge` adds up repeated successors and drops zeros.
        """
        import scipy.sparse

        if self.matrix is not None:
            return self.matrix
        if self.transitions is not None:
            return scipy.sparse.csr_array(self.transitions.reshape(-1, self.transitions.shape[-1]))
        probabilities, successors = np.broadcast_arrays(self.probabilities, self.successors)
        *rows, width = successors.shape
        starts = np.arange(0, successors.size + 1, width, dtype=np.int32)
        matrix = scipy.sparse.csr_array(
            (probabilities.flatten(), successors.flatten(), starts), (math.prod(rows), rows[-2])
        )
        if merge:
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        return matrix


def garnet(*shape: int, **settings: Any) -> Case:
    import jaxdp

    return Case.of(jaxdp.problems.garnet(*shape, **settings))


def full_rows(states: int, actions: int, seed: int = 0) -> Case:
    """A random dense model in which no probability is zero."""
    rng = np.random.default_rng(seed)
    transitions = rng.random((states, actions, states))
    transitions /= transitions.sum(-1, keepdims=True)
    return Case(transitions=transitions, rewards=rng.random((states, actions)), discount=0.99)


def inventory_table(max_order: int, life: int, issue: str, demand_mean: float) -> dict:
    """The perishable-inventory problem at its default costs, written again in NumPy."""
    from scipy.special import gammainc

    levels = max_order + 1
    orders, demand = np.arange(levels, dtype=np.int32), np.arange(101, dtype=np.int32)
    chances = np.diff(gammainc(4.0, (demand[:-1] + 0.5) * 4 / demand_mean), prepend=0, append=1)
    # Every demand beyond the largest stock leaves the same state, so those outcomes are one.
    last = min(life * max_order, 100)
    unmet = (demand - np.arange(life * max_order + 1)[:, None]).clip(0) @ chances
    demand, chances = demand[: last + 1], np.append(chances[:last], chances[last:].sum())
    stock = np.indices((levels,) * life, np.int32).reshape(life, -1, 1)  # [age, state, 1]
    issued_first = stock[::-1].cumsum(0)[::-1] if issue == "fifo" else stock.cumsum(0)
    left = (issued_first - demand).clip(0, stock)  # [age, state, demand]
    cost = 5 * unmet[stock.sum(0)[:, 0]] + (7 * left[-1] + left[:-1].sum(0)) @ chances
    aged = np.ravel_multi_index(tuple(left[:-1]), (levels,) * (life - 1)).astype(np.int32)
    return {
        "successors": orders[:, None] * levels ** (life - 1) + aged[:, None],
        "probabilities": chances,
        "rewards": -cost[:, None] - 3.0 * orders,
    }
