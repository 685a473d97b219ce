"""Robust solves, against a linear program for every backup."""

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxdp
from jaxdp import problems, robust_value_iteration as robust
from tests.reference import optimal_values, policy_values, random_tables

S, A, DISCOUNT = 7, 2, 0.9


def lowest_mean(worth, row, l1=None, lower=None, upper=None, unseen=False):
    """min p·worth and its p, by a linear program in p and |p − row|."""
    size = len(row)
    one, zero, eye = np.ones(size), np.zeros(size), np.eye(size)
    ball = {}
    if l1 is not None:
        lower, upper = zero, (row > 0) | unseen
        distances = np.block([[eye, -eye], [-eye, -eye], [zero, one]])
        ball = {"A_ub": distances, "b_ub": [*row, *-row, l1]}
    bounds = [*zip(np.maximum(lower, 0), 1.0 * upper, strict=True), *[(0, None)] * size]
    found = linprog([*worth, *zero], A_eq=[[*one, *zero]], b_eq=[1], bounds=bounds, **ball)
    return found.x[:size]


def reference(p, r, start, terminal, feasible, sign=1, unseen=False, episodic=False, **limits):
    """The robust optimum for rewards `r[S, A, S]` or `[S, A]`, by iterating from `start`.

    Each round solves the model that the linear programs choose. It ends at a fixed point.
    """
    values, size = start, len(p)
    ends = np.where(p.sum(-1) < 1 - 1e-6, 1 - p.sum(-1), 0)
    limits = {
        name: np.broadcast_to(x, ends.shape if name == "l1" else p.shape)
        for name, x in limits.items()
    }
    for _ in range(10):
        rows = np.zeros(p.shape)
        for at in zip(*np.nonzero(feasible & ~terminal[:, None]), strict=True):
            own = {name: x[at] for name, x in limits.items()}
            worth, row = DISCOUNT * values + (r[at] if r.ndim == 3 else 0), p[at]
            if episodic:
                worth, row = np.append(worth, 0), np.append(row, ends[at])
                if "lower" in own:
                    own = {
                        "lower": np.append(own["lower"], 0),
                        "upper": np.append(own["upper"], ends[at] > 0),
                    }
            rows[at] = lowest_mean(sign * worth, row, unseen=unseen, **own)[:size]
        paid = np.where(feasible, (rows * r).sum(-1) if r.ndim == 3 else r, -np.inf)
        before, values = (
            values,
            optimal_values(rows, np.where(terminal[:, None], 0, paid), DISCOUNT).astype(float),
        )
        if abs(values - before).max() < 1e-12:
            return values
    raise AssertionError("the reference did not settle")


CASES = {
    "ball": {},
    "ball-costs-by-transition": {
        "minimize": True,
        "by_transition": True,
        "episodic": True,
        "sparse": True,
    },
    "ball-unseen": {"unseen": True, "episodic": True, "sparse": True},
    "ball-unseen-optimistic": {"unseen": True, "optimistic": True, "minimize": True},
    "intervals": {"intervals": True, "episodic": True, "by_transition": True},
    "intervals-optimistic": {
        "intervals": True,
        "optimistic": True,
        "minimize": True,
        "sparse": True,
    },
    "intervals-long-rows": {"intervals": True, "states": 42, "episodic": True},
    "ball-long-rows": {"states": 42, "by_transition": True},
    "ball-middling-rows": {"states": 12, "episodic": True, "optimistic": True},
}
SLOW = {"ball-unseen-optimistic", "ball-long-rows", "ball-middling-rows"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CASES]
)
def test_the_bound_holds_against_linear_programs(name):
    case, rng = CASES[name].get, np.random.default_rng(len(name))
    size = case("states", S)
    p, r = random_tables(1, (), size, A, 3 if size == S else size)
    r = rng.uniform(-1, 1, p.shape) if case("by_transition") else r
    if case("episodic"):
        p *= np.where(rng.random((size, A, 1)) < 0.4, 0.8, 1)
    terminal, feasible = np.arange(size) == 2, np.arange(size * A).reshape(size, A) % 5 != 1
    masks = {"terminal": terminal, "feasible": feasible, "episodic": case("episodic", False)}
    sign, per = -1 if case("minimize") else 1, "transition" if r.ndim == 3 else "action"
    mdp = jaxdp.DenseMDP(p, sign * r, DISCOUNT, minimize=sign < 0, reward_per=per, **masks)
    limits = given = {"l1": rng.choice([0, 0.1, 0.7, 3], (size, A))}
    if case("intervals"):
        limits = given = {
            "lower": p - 0.1 * rng.random(p.shape),
            "upper": p * (1 + rng.random(p.shape)),
        }
    if case("sparse"):
        mdp = mdp.to_sparse()
    if case("sparse") and case("intervals"):
        given = {
            k: np.take_along_axis(x, np.asarray(mdp.successors), -1) for k, x in limits.items()
        }
    flags = {"optimistic": case("optimistic", False), "unseen": case("unseen", False)}

    solution = robust(mdp, tol=np.array([1e-9, 1e-2, 1.0]), **given, **flags)
    side = -1 if flags["optimistic"] else 1
    found = sign * solution.values
    truth = reference(p, r, found[0], sign=side, unseen=flags["unseen"], **masks, **limits)
    assert (abs(found - truth).max(1) <= solution.error_bound + 1e-12).all()

    worst = solution[0].worst_case
    assert type(worst) is type(mdp) and worst.minimize == mdp.minimize
    rows = worst.to_dense().transitions * ~terminal[:, None, None]
    used, slack = feasible & ~terminal[:, None], 1e-12
    if case("intervals"):
        assert ((limits["lower"] - slack <= rows) & (rows <= limits["upper"] + slack))[used].all()
    else:
        distance = abs(rows - p).sum(-1) + abs((rows - p).sum(-1))
        assert (distance <= limits["l1"] + slack)[used].all()
    paid = ((rows * r).sum(-1) if r.ndim == 3 else r) * ~terminal[:, None]
    assert np.allclose(policy_values(rows, paid, DISCOUNT, solution.policy[0]), truth, 0, 1e-8)


def test_a_curve_over_radii_starts_at_the_plain_solution():
    forest = problems.forest()
    curve = robust(forest, l1=[0.0, 0.2, 0.4])
    # The other side can only make fires more likely.
    for radius, values in zip([0.0, 0.2, 0.4], curve.values, strict=True):
        rows = np.array(forest.transitions)
        rows[:, 0] = np.where(rows[:, 0] > 0.5, 0.9 - radius / 2, rows[:, 0] * (1 + 5 * radius))
        assert np.allclose(values, optimal_values(rows, np.asarray(forest.rewards), 0.9), 0, 1e-6)
    assert curve.worst_case.batch_shape == (3,)


def test_float32_keeps_the_digits_of_its_limits():
    # State 0 pays 1 for as long as it lasts, and float32 alone cannot prove this tolerance.
    rows = np.float32([[[0.875, 0.125]], [[0, 1]]])
    mdp = jaxdp.DenseMDP(rows, np.float32([[1], [0]]), 0.999)
    solution = robust(mdp, l1=0.2499, optimistic=True)
    assert solution.values.dtype == np.float32
    assert (
        abs(float(solution.values[0]) - 1 / (1 - 0.999 * (0.875 + 0.2499 / 2)))
        <= solution.error_bound
    )


def test_the_faintest_outcome_is_in_the_ball():
    mdp = jaxdp.DenseMDP(np.float32([[[1, 1e-42]], [[0, 1]]]), np.float32([[1], [0]]), 0.999)
    assert np.isclose(robust(mdp, l1=1.0).values[0], 1 / (1 - 0.999 / 2), 1e-4)


@pytest.mark.slow
def test_radii_may_be_traced():
    p, r = (x.astype(np.float32) for x in random_tables(0, (), S, A))
    mdp, radii = jaxdp.DenseMDP(p, r, DISCOUNT), np.float32([0.3, -1])
    found = jax.jit(jax.vmap(lambda radius: robust(mdp, l1=radius).values))(radii)
    everything = np.zeros(S, bool), np.ones((S, A), bool)
    p = p / p.sum(-1, keepdims=True, dtype=float)
    assert np.allclose(found[0], reference(p, r, np.zeros(S), *everything, l1=0.3), 0, 1e-4)
    assert np.isnan(found[1]).all()


def test_intervals_without_a_distribution_are_refused_by_place():
    mdp = problems.forest().with_labels(jaxdp.Labels(["young", "middle", "old"], ["wait", "cut"]))
    p = np.asarray(mdp.transitions)
    for side, entry, cause in [
        ("lower", 0.6, r"successor 0 has the limits \[0.6, 0.5\]"),
        ("lower", np.nan, "limits .nan"),
        ("lower", 0.3, "lower sums to 1.2"),
        ("upper", 0.0, "upper sums to only 0.9"),
    ]:
        limits = {"lower": p.copy(), "upper": p.copy()}
        limits["lower"][1, 0, 0], limits["upper"][1, 0, 0] = 0, 0.5
        limits[side][1, 0, 0] = entry
        with pytest.raises(ValueError, match=f"state 'middle', action 'wait' hold no.*{cause}"):
            robust(mdp, **limits)


def test_bad_arguments_are_refused():
    mdp = problems.forest()
    p = mdp.transitions
    with_then = jaxdp.SparseMDP([[[0]]], [[[1.0]]], [[1.0]], 0.5, then=np.eye(1))
    for model, given, message in [
        (mdp, {}, "either l1"),
        (mdp, {"l1": 0.1, "lower": p, "upper": p}, "either l1"),
        (mdp, {"l1": -0.1}, "at least 0"),
        (mdp, {"lower": p[0], "upper": p}, r"must be \[..., S, A, S\]"),
        (mdp, {"lower": p, "upper": p, "unseen": True}, "goes with l1"),
        (mdp.replace(discount=[0.5, 0.6, 0.7], discount_per="state"), {"l1": 0.1}, "discount"),
        (with_then, {"l1": 0.1}, "then="),
        (mdp.replace(discount=1.0), {"l1": 0.1}, "below 1"),
        (mdp.replace(discount=np.full((3, 2), 0.5)), {"l1": np.ones((3, 2))}, "could be"),
    ]:
        with pytest.raises(ValueError, match=message):
            robust(model, **given)
