"""Each public solver, operator and analysis, on each form of model, in each way to call it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import jaxdp
from benchmarks.cases import Case
from benchmarks.peers import Setting
from benchmarks.race import Options, against_peer, time_peers
from benchmarks.reference import Operator, judge, reference
from benchmarks.report import duration, table
from benchmarks.throughput import DISCOUNT, Hashed
from benchmarks.timing import best_time, timed

HORIZON, TEMPERATURE, STEPS, EPISODES, MAPPED = 20, 0.5, 200, 1000, 4
PEER_CAP = 1.0
STATES = {  # tiny, medium and large
    "dense": (16, 300, 1200),
    "sparse": (16, 20_000, 200_000),
    "function": (16, 20_000, 200_000),
}


@dataclass(frozen=True, eq=False)
class Subject:
    """A model's arrays, and NumPy's answers about it."""

    spec: Hashed
    case: Case
    operator: Operator

    @classmethod
    @cache
    def of(cls, form: str, states: int, dtype: Any) -> "Subject":
        spec = Hashed(form, states, outcomes=None if form == "dense" else 8, dtype=dtype)
        successors, probabilities, rewards = spec.tables(np)
        dynamics = {"successors": successors, "probabilities": probabilities}
        dynamics = {"transitions": probabilities} if form == "dense" else dynamics
        tol = 1e-6 if dtype == np.float64 else 1e-3
        case = Case(**dynamics, rewards=rewards, discount=DISCOUNT, tol=tol)
        return cls(spec, case, Operator(case))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """What a user would pass. A function model keeps only its rewards in an array."""
        values, policy = self.case.probe
        tables = {} if self.spec.form == "function" else self.case.arrays
        tables.pop("discount", None)
        return tables | {"rewards": self.case.rewards, "values": values, "policy": policy}

    def step(self, state: jax.Array, action: jax.Array, rewards: jax.Array) -> tuple:
        return *self.spec.rows(jnp, state * self.spec.actions + action)[:2], rewards[state, action]

    def ask(self, question: "Question", arrays: dict) -> Any:
        """Build the model from `arrays`, and call the function."""
        tables = dict(arrays)
        values, policy = tables.pop("values"), tables.pop("policy")
        if self.spec.form == "function":
            mdp = jaxdp.FunctionMDP(
                self.step, *self.case.rewards.shape, DISCOUNT, tables["rewards"]
            )
        else:
            mdp = replace(self.case, **tables).model()
        return question.call(mdp=mdp, values=values, policy=policy, tol=self.case.tol)

    def q_values(self) -> np.ndarray:
        return self.operator.q_values(self.case.probe[0].astype(float))

    def optimum(self, **settings: Any) -> np.ndarray:
        return reference(replace(self.case, **settings), np.zeros(self.spec.states))

    def policy_values(self) -> np.ndarray:
        values, policy = self.case.probe
        return self.operator.follow(policy, 0.0 * values[None], STEPS)

    def soft_values(self) -> np.ndarray:
        values = np.zeros((1, self.spec.states))
        for _ in range(30):
            q_values = self.operator.q_values(values) / TEMPERATURE
            values, last = TEMPERATURE * scipy.special.logsumexp(q_values, -1), values
        return values + DISCOUNT / (1 - DISCOUNT) * (values - last).mean()

    def visits(self, weights: np.ndarray) -> np.ndarray:
        """A weighted sum of the distributions at each step, from state 0."""
        states = np.arange(self.spec.states)
        backwards = self.operator.matrix[states * self.spec.actions + self.case.probe[1]].T
        now, total = 1.0 * (states == 0), 0.0
        for weight in weights:
            now, total = backwards @ now, total + weight * now
        return total[None]


@dataclass(frozen=True)
class Question:
    call: Callable[..., Any]  # takes mdp, values, policy and tol by name
    expected: Callable[[Subject], np.ndarray]
    quantecon: tuple = ()  # its settings for the same method, as (method, knobs)
    tol: float | None = None  # for a random answer


def _values_by(solver: Callable, *quantecon: tuple) -> Question:
    return Question(lambda mdp, tol, **_: solver(mdp, tol=tol).values, Subject.optimum, quantecon)


def _mean_return(mdp: Any, policy: Any, **_: Any) -> Any:
    return jaxdp.simulate(mdp, policy, 0, steps=STEPS, episodes=EPISODES).returns.mean()


SPAN_VI, MPI = ("mpi", {"k": 0}), ("mpi", {"k": 5})
QUESTIONS = {
    "solve": _values_by(jaxdp.solve, MPI),
    "value_iteration": _values_by(jaxdp.value_iteration, SPAN_VI),
    "policy_iteration": _values_by(jaxdp.policy_iteration, ("pi", {})),
    "modified_policy_iteration": _values_by(jaxdp.modified_policy_iteration, MPI),
    "q_value_iteration": _values_by(jaxdp.q_value_iteration, SPAN_VI),
    "async_value_iteration": _values_by(jaxdp.async_value_iteration),
    "evaluate_policy": Question(
        lambda mdp, policy, tol, **_: jaxdp.evaluate_policy(mdp, policy, tol=tol).values,
        Subject.policy_values,
        (("evaluate", {}),),
    ),
    "backward_induction": Question(
        lambda mdp, **_: jaxdp.backward_induction(mdp, HORIZON).values[0],
        lambda subject: subject.optimum(criterion="finite", horizon=HORIZON),
        (("backward", {}),),
    ),
    "relative_value_iteration": Question(
        lambda mdp, tol, **_: jaxdp.relative_value_iteration(mdp, tol=tol).gain,
        lambda subject: subject.optimum(criterion="average", discount=1.0),
    ),
    "soft_value_iteration": Question(
        lambda mdp, tol, **_: jaxdp.soft_value_iteration(mdp, TEMPERATURE, tol=tol).values,
        Subject.soft_values,
    ),
    "q_values": Question(lambda mdp, values, **_: jaxdp.q_values(mdp, values), Subject.q_values),
    "bellman_backup": Question(
        lambda mdp, values, **_: jaxdp.bellman_backup(mdp, values),
        lambda subject: subject.q_values().max(-1),
        (("backup", {}),),
    ),
    "greedy_policy": Question(
        lambda mdp, values, **_: jaxdp.greedy_policy(mdp, values),
        lambda subject: subject.q_values().argmax(-1),
        (("greedy", {}),),
    ),
    "occupancy": Question(
        lambda mdp, policy, tol, **_: jaxdp.occupancy(mdp, policy, 0, tol=tol),
        lambda subject: subject.visits(DISCOUNT ** np.arange(STEPS)),
    ),
    "stationary_distribution": Question(
        lambda mdp, policy, tol, **_: jaxdp.stationary_distribution(mdp, policy, tol=tol),
        lambda subject: subject.visits(np.arange(STEPS) == STEPS - 1),
        (("stationary", {}),),
    ),
    # Returns have a standard deviation under 1, so this is at least six standard errors.
    "simulate": Question(_mean_return, lambda subject: subject.policy_values()[:, :1], tol=0.2),
}


def verdict(subject: Subject, question: Question, answer: Any, truth: np.ndarray) -> dict:
    case = replace(subject.case, tol=question.tol or subject.case.tol)
    return judge(case, np.asarray(answer), truth)


def check(name: str, form: str, states: int, dtype: Any) -> dict:
    """One plain call, against NumPy."""
    subject, question = Subject.of(form, states, dtype), QUESTIONS[name]
    answer = subject.ask(question, subject.arrays)
    return verdict(subject, question, answer, question.expected(subject))


def run(name: str, form: str, states: int, dtype: Any, ways: tuple, options: Options) -> dict:
    """Time the plain calls, and the call under each of `ways`: "jit" and "vmap"."""
    subject, question = Subject.of(form, states, dtype), QUESTIONS[name]
    ask, arrays, seconds = partial(subject.ask, question), subject.arrays, options.seconds / 20
    answer, first_call = timed(partial(ask, arrays))
    row = {"first_call": first_call, "from_arrays": best_time(partial(ask, arrays), seconds)}
    answers, truth = [answer], question.expected(subject)
    with jax.enable_x64(dtype == np.float64):
        arrays = jax.tree.map(jnp.asarray, arrays)
        calls = {"jax": partial(ask, arrays)}
        if "jit" in ways:
            calls["jit"] = partial(jax.jit(ask), arrays)
        if "vmap" in ways:
            mapped = jax.vmap(lambda arrays, paid: ask(arrays | {"rewards": paid}), (None, 0))
            calls["vmap"] = partial(
                jax.jit(mapped), arrays, jnp.stack([arrays["rewards"]] * MAPPED)
            )
        for label, call in calls.items():
            answers.append(np.asarray(call()))
            row[label] = best_time(call, seconds) / (MAPPED if label == "vmap" else 1)

    # Peers need a table, so they are not put beside function models here.
    methods = () if form == "function" else question.quantecon
    settings = [Setting(f"QuantEcon {form}", method, **knobs) for method, knobs in methods]
    case = replace(subject.case, horizon=HORIZON)
    return row | {
        "function": name,
        "model": f"{form}, {states:,} states, {np.dtype(dtype).name}",
        "peers": time_peers(case, settings, truth, options, PEER_CAP, seconds),
        "correct": all(verdict(subject, question, x, truth)["correct"] for x in answers),
    }


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    """Compiling dominates, so by default each function meets each form, size and type just once."""
    plans = [
        ("dense", 2, np.float64, ("vmap",)),
        ("sparse", 1, np.float32, ("jit",)),
        ("function", 0, np.float64, ()),
    ]
    if options.all_settings:
        plans = list(product(STATES, range(3), (np.float32, np.float64), [("jit", "vmap")]))
    return {
        f"{name}:{form}" + f"-{size}-{dtype.__name__}" * options.all_settings: partial(
            run, name, form, STATES[form][0 if options.quick else size], dtype, ways, options
        )
        for name in QUESTIONS
        for form, size, dtype, ways in plans
    }


def tables(rows: list[dict]) -> dict[str, str]:
    header = ["function", "model", "from NumPy arrays", "peer", "its time", "ratio"]
    header += ["from JAX arrays", "in `jit`", "under `vmap`, a member", "first call"]
    cells = (
        [
            f"`{row['function']}`",
            row["model"],
            duration(row["from_arrays"]),
            *against_peer(row, "from_arrays"),
            *(duration(row.get(way)) for way in ("jax", "jit", "vmap", "first_call")),
        ]
        for row in rows
    )
    return {"functions": table(header, cells)}
