"""Each public solver, operator and analysis, with NumPy's answer to check it against."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.special

import jaxdp
from benchmarks.cases import full_rows, garnet
from benchmarks.peers import Setting, mpi
from benchmarks.reference import Operator, judge, reference

DISCOUNT, HORIZON, TEMPERATURE, STEPS, EPISODES = 0.9, 20, 0.5, 200, 1000
STATES = {"dense": (16, 1200), "sparse": (16, 20_000), "function": (16, 20_000)}  # tiny, and usual


def _look_up(state: jax.Array, action: jax.Array, tables: dict) -> tuple:
    return tuple(tables[name][state, action] for name in ("successors", "probabilities", "rewards"))


class Subject:
    """A random model's arrays, and NumPy's answers about it."""

    def __init__(self, form: str, states: int, dtype: Any) -> None:
        case = full_rows(states, 4) if form == "dense" else garnet(states, 4, 8, sparse=True)
        tol = 1e-6 if dtype == np.float64 else 1e-3
        self.form, self.states = form, states
        self.case = replace(case.astype(dtype), discount=DISCOUNT, tol=tol)
        self.operator = Operator(self.case)
        tables = {name: array for name, array in self.case.arrays.items() if name != "discount"}
        self.arrays = tables, *self.case.probe

    def ask(self, question: "Question", arrays: tuple) -> Any:
        """Build the model from `arrays`, and call the function."""
        tables, values, policy = arrays
        if self.form == "function":
            mdp = jaxdp.FunctionMDP(_look_up, self.states, 4, DISCOUNT, tables)
        else:
            mdp = replace(self.case, **tables).model()
        return question.call(mdp=mdp, values=values, policy=policy, tol=self.case.tol)

    def judge(self, question: "Question", answer: Any, truth: np.ndarray) -> dict:
        return judge(
            replace(self.case, tol=question.tol or self.case.tol), np.asarray(answer), truth
        )

    def q_values(self) -> np.ndarray:
        return self.operator.q_values(self.case.probe[0].astype(float))

    def optimum(self, **settings: Any) -> np.ndarray:
        return reference(replace(self.case, **settings), np.zeros(self.states))

    def policy_values(self) -> np.ndarray:
        values, policy = self.case.probe
        return self.operator.follow(policy, 0.0 * values[None], STEPS)

    def soft_values(self) -> np.ndarray:
        values = np.zeros((1, self.states))
        for _ in range(30):
            q_values = self.operator.q_values(values) / TEMPERATURE
            values, last = TEMPERATURE * scipy.special.logsumexp(q_values, -1), values
        return values + DISCOUNT / (1 - DISCOUNT) * (values - last).mean()

    def visits(self, weights: np.ndarray) -> np.ndarray:
        """A weighted sum of the distributions at each step, from state 0."""
        states = np.arange(self.states)
        backwards = self.operator.matrix[states * 4 + self.case.probe[1]].T
        now, total = 1.0 * (states == 0), 0.0
        for weight in weights:
            now, total = backwards @ now, total + weight * now
        return total[None]


@dataclass(frozen=True)
class Question:
    call: Callable[..., Any]  # takes mdp, values, policy and tol by name
    expected: Callable[[Subject], np.ndarray]
    surveyed: tuple[str, ...] = ()  # the forms of model on which the survey times it
    peers: Callable[[str], list[Setting]] = lambda form: []  # the same method, for a form
    tol: float | None = None  # for a random answer


def _quantecon(method: str, **knobs: int) -> Callable:
    return lambda form: [Setting(f"QuantEcon {form}", method, **knobs)]


def _values_by(solver: Callable, *survey: Any) -> Question:
    return Question(lambda mdp, tol, **_: solver(mdp, tol=tol).values, Subject.optimum, *survey)


def _mean_return(mdp: Any, policy: Any, **_: Any) -> Any:
    return jaxdp.simulate(mdp, policy, 0, steps=STEPS, episodes=EPISODES).returns.mean()


DENSE, SPARSE, BOTH = ("dense",), ("sparse",), ("dense", "sparse")
QUESTIONS = {
    "solve": _values_by(jaxdp.solve, BOTH, _quantecon("mpi", k=5)),
    # QuantEcon's MPI with no evaluation sweeps is value iteration with the faster, span-based stop.
    "value_iteration": _values_by(jaxdp.value_iteration, BOTH, _quantecon("mpi", k=0)),
    "policy_iteration": _values_by(jaxdp.policy_iteration, DENSE, _quantecon("pi")),
    "modified_policy_iteration": _values_by(
        partial(jaxdp.modified_policy_iteration, sweeps=5), SPARSE, _quantecon("mpi", k=5)
    ),
    "q_value_iteration": _values_by(jaxdp.q_value_iteration),
    "async_value_iteration": _values_by(jaxdp.async_value_iteration, DENSE),
    "evaluate_policy": Question(
        lambda mdp, policy, tol, **_: jaxdp.evaluate_policy(mdp, policy, tol=tol).values,
        Subject.policy_values,
        DENSE,
        _quantecon("evaluate"),
    ),
    "backward_induction": Question(
        lambda mdp, **_: jaxdp.backward_induction(mdp, HORIZON).values[0],
        lambda subject: subject.optimum(criterion="finite", horizon=HORIZON),
        BOTH,
        _quantecon("backward"),
    ),
    "relative_value_iteration": Question(
        lambda mdp, tol, **_: jaxdp.relative_value_iteration(mdp, tol=tol).gain,
        lambda subject: subject.optimum(criterion="average", discount=1.0),
        SPARSE,
        lambda form: [*mpi("mdpsolver", 3), *mpi("mdpsolver", 3, threads=True)],
    ),
    "soft_value_iteration": Question(
        lambda mdp, tol, **_: jaxdp.soft_value_iteration(mdp, TEMPERATURE, tol=tol).values,
        Subject.soft_values,
        SPARSE,
    ),
    "q_values": Question(lambda mdp, values, **_: jaxdp.q_values(mdp, values), Subject.q_values),
    "bellman_backup": Question(
        lambda mdp, values, **_: jaxdp.bellman_backup(mdp, values),
        lambda subject: subject.q_values().max(-1),
        BOTH,
        _quantecon("backup"),
    ),
    "greedy_policy": Question(
        lambda mdp, values, **_: jaxdp.greedy_policy(mdp, values),
        lambda subject: subject.q_values().argmax(-1),
    ),
    "occupancy": Question(
        lambda mdp, policy, tol, **_: jaxdp.occupancy(mdp, policy, 0, tol=tol),
        lambda subject: subject.visits(DISCOUNT ** np.arange(STEPS)),
    ),
    "stationary_distribution": Question(
        lambda mdp, policy, tol, **_: jaxdp.stationary_distribution(mdp, policy, tol=tol),
        lambda subject: subject.visits(np.arange(STEPS) == STEPS - 1),
        DENSE,
        _quantecon("stationary"),
    ),
    # Returns have a standard deviation under 1, so this is at least six standard errors.
    "simulate": Question(_mean_return, lambda subject: subject.policy_values()[:, :1], tol=0.2),
}


def check(name: str, form: str, states: int, dtype: Any) -> dict:
    """One plain call, against NumPy."""
    subject, question = Subject(form, states, dtype), QUESTIONS[name]
    answer = subject.ask(question, subject.arrays)
    return subject.judge(question, answer, question.expected(subject))
