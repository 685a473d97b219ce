"""Function models, against the tables that NumPy builds from the same formulas."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from jaxdp import FunctionMDP
from jaxdp.models import generated
from jaxdp.models.rule import trace_rule
from jaxdp.transitions.process import TableProcess

S, A, K = 7, 3, 12
VALUES = np.sqrt(np.arange(S))
DEMAND = np.arange(K, 0, -1) / (K * (K + 1) / 2)
PARAMS = {"demand": DEMAND, "price": 2.0}


def shop(stock, order, params):
    """It overfills where `fits` forbids the order."""
    sold = jnp.minimum(jnp.arange(K), stock)
    return stock - sold + order, params["demand"], params["price"] * sold - order


def fits(stock, order, params):
    return stock + order < S


def closed(stock, params):
    return stock == 0


def model(params=PARAMS, **options):
    return FunctionMDP(shop, S, A, 0.9, params, feasible=fits, terminal=closed, **options)


def expected(price=2.0):
    q = np.full((S, A), -np.inf)
    for stock, order in np.ndindex(S, A):
        sold = np.minimum(np.arange(K), stock)
        if stock + order < S:
            q[stock, order] = DEMAND @ (price * sold - order + 0.9 * VALUES[stock - sold + order])
    q[0] = 0
    return q


def lookahead(process):
    values = jnp.asarray(VALUES, process.dtype)
    return process.map_blocks(lambda block: block.lookahead(values, process.constants.discount))


@pytest.fixture(params=["table", "payoffs", "nothing"])
def stored(request, monkeypatch):
    """Make a small model behave as larger ones do, in blocks of which the last is short."""
    if request.param != "table":
        monkeypatch.setattr(generated, "BLOCK_ENTRIES", 3 * A * K)
        monkeypatch.setattr(generated, "_CACHE_BYTES", 0)
    if request.param == "nothing":
        monkeypatch.setattr(generated, "_TABLE_BYTES", 0)
    return request.param


@pytest.mark.slow
def test_process_and_its_chains(stored):
    actions = np.array([0, 2, 1, 2, 0, 1, 0], np.int32)
    weights = (np.eye(A)[actions] + np.eye(A)[0]) / 2

    def everything(mdp):
        process = mdp.process()
        assert isinstance(process, TableProcess) == (stored == "table")
        chains = [lookahead(process.under(jnp.asarray(p)))[:, 0] for p in (actions, weights)]
        block = process.block(jnp.array([5, 2]))
        assert block.transitions.successors.shape == (2, A, K)
        return lookahead(process), *chains, block.lookahead(jnp.asarray(VALUES), 0.9)

    with jax.enable_x64(True):
        found = jax.jit(everything)(model())
    q = expected()
    chosen = q[np.arange(S), actions]
    for mine, theirs in zip(found, [q, chosen, (chosen + q[:, 0]) / 2, q[[5, 2]]], strict=True):
        assert_allclose(mine, theirs, rtol=1e-14)


@pytest.mark.parametrize("stored", ["payoffs"], indirect=True)
def test_gradient_in_params(stored):
    def total(price):
        return lookahead(model({**PARAMS, "price": price}).process())[:, 0].sum()

    slope = (expected(3.0)[:, 0] - expected(2.0)[:, 0]).sum()
    assert jax.jit(jax.grad(total))(2.0) == pytest.approx(slope, rel=1e-5)


def test_outcomes_merge_only_if_params_cannot_move_them():
    def shifted(stock, order, limit):
        return jnp.minimum(jnp.arange(K), limit), DEMAND, 0.0

    assert model().sweep_entries == S * A * S
    assert FunctionMDP(shifted, S, A, 0.9, 1).sweep_entries == S * A * K


def test_batches_conversions_and_stacks():
    batch = model({**PARAMS, "price": np.array([2.0, 3.0])}, batch_axes={"demand": 0, "price": 1})
    stacked = jaxdp.stack([model(), model({**PARAMS, "price": 3.0})])
    assert isinstance(stacked, FunctionMDP)
    assert batch.replace(discount=[[0.1], [0.2], [0.3]]).batch_shape == (3, 2)
    assert batch[1].replace(params={**PARAMS, "price": 5.0}).batch_shape == ()
    for mdp in batch, stacked:
        assert mdp.batch_shape == (2,)
        assert mdp[1].params["price"] == 3
    table = batch.to_dense()[1]
    q = (table.transitions * (table.rewards + 0.9 * VALUES)).sum(-1)
    assert_allclose(np.where(table.feasible, q, -np.inf)[1:], expected(3.0)[1:])
    assert_array_equal(table.terminal, np.arange(S) == 0)


def test_a_known_step_is_not_traced_again_but_its_rows_are_checked():
    def step(*at):
        traces.append(at)
        return shop(*at)

    traces = []
    mdp = FunctionMDP(step, S, A, 0.9, PARAMS, feasible=fits)
    traces.clear()
    assert mdp.replace(params={**PARAMS, "price": 3.0}).sweep_entries == S * A * S
    assert not traces
    with pytest.raises(ValueError, match="sums to 2"):
        mdp.replace(params={**PARAMS, "demand": 2 * DEMAND})


def test_rewards_kept_from_the_check_belong_to_their_own_params():
    cheap, dear = model(), model({**PARAMS, "price": 3.0})
    mapped = jax.tree.unflatten(jax.tree.structure(dear), jax.tree.leaves(cheap))
    replaced = cheap._for_solving().replace(params=dear.params)
    assert cheap.fastest_form() is cheap  # what users hold has no derived leaves
    q_values = jax.jit(lambda mdp: lookahead(mdp.process()))
    for mdp, price in (cheap, 2.0), (dear, 3.0), (mapped, 2.0), (replaced, 3.0):
        with jax.enable_x64(True):
            assert_allclose(q_values(mdp._for_solving()), expected(price), rtol=1e-14)


def test_kept_rewards_go_with_their_model():
    kept = weakref.ref(model()._for_solving()._payoffs.rewards)
    gc.collect()
    assert kept() is None


@pytest.mark.slow
def test_a_host_callback_is_asked_again():
    paid = np.float32([1])

    def step(state, action, params):
        like = jax.ShapeDtypeStruct((), np.float32)
        reward = jax.pure_callback(lambda _: paid[0], like, state, vmap_method="sequential")
        return jnp.stack([state, state]), jnp.full(2, 0.5), reward

    mdp = FunctionMDP(step, S, 1, 0.5)
    paid[0] = 2
    assert_array_equal(rewards_of(mdp._for_solving()), 2)
    paid[0] = np.nan
    with pytest.raises(ValueError, match="is nan"):
        mdp.replace(params=None)


def test_new_params_compile_nothing(caplog):
    mdp = model()
    with jax.log_compiles():
        mdp.replace(params={"demand": DEMAND[::-1], "price": 7.0}, discount=0.5)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def tampered(state, action, row):
    """Stay put, but in state 4 under action 1 do as ``row`` says."""
    here = (state == 4) & (action == 1)
    return tuple(jnp.where(here, row[i], usual) for i, usual in enumerate((state, 1.0, 0.0)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((S, 1.0, 0.0), "state 4, action 1 lists 7 "),
        ((-1, 1.0, 0.0), "state 4, action 1 lists -1 "),
        ((0, 0.9, 0.0), "state 4, action 1 sums to 0.9"),
        ((0, -1.0, 0.0), "state 4, action 1 gives successor 0 the probability -1"),
        ((0, 1.0, np.nan), "rewards at state 4, action 1 is nan"),
    ],
)
def test_bad_rows_are_named(row, message):
    with pytest.raises(ValueError, match=message):
        FunctionMDP(tampered, S, A, 0.9, row)


def test_a_bad_member_is_named_or_fails_alone():
    rows = np.array([0, S]), np.ones(2), np.zeros(2)
    with pytest.raises(ValueError, match="batch member 1 at state 4, action 1"):
        FunctionMDP(tampered, S, A, 0.9, rows, batch_axes=1)
    traced = jax.vmap(lambda row: lookahead(FunctionMDP(tampered, S, A, 0.9, row).process()))
    assert np.argwhere(np.isnan(jax.jit(traced)(rows))).tolist() == [[1, 4, 1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_states": 2**31}, "limit"),
        ({"num_actions": 0}, "positive integer"),
        ({"terminal": np.zeros(S, bool)}, "terminal must be a function"),
        ({"terminal": lambda s, p: jnp.zeros(2)}, "one boolean"),
        ({"feasible": lambda s, a, p: s != 3}, "state 3 is not terminal"),
        ({"step": lambda s, a, p: (s, 1.0)}, "three things"),
        ({"step": lambda s, a, p: (s / 2, 1.0, 0.0)}, "must be integers"),
        ({"step": lambda s, a, p: (s, jnp.ones(2), 0.0)}, r"both must be \[K\]"),
        ({"step": lambda s, a, p: (s, 1.0, jnp.ones(2))}, "reward of shape"),
        ({"params": {"mode": "fast"}}, r"params\['mode'\] must be an array"),
        ({"params": {"x": 1.0}, "batch_axes": 1}, "not 1 batch axes"),
        ({"params": {"x": 1.0}, "batch_axes": {"y": 0}}, "prefix"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    stay = {"step": lambda s, a, p: (s, 1.0, 0.0), "num_states": S, "num_actions": A}
    with pytest.raises(ValueError, match=message):
        FunctionMDP(**{**stay, "discount": 0.9, **changes})


def test_memory_follows_the_states_not_the_entries():
    size, actions, width = 3_000_000, 20, 100
    assert size * actions * width > 2**32

    def step(state, action, params):
        return (state + action * jnp.arange(width)) % size, jnp.full(width, 1 / width), 1.0

    def sweep(values):
        mdp = FunctionMDP(step, size, actions, 0.9)
        with pytest.raises(ValueError, match="dense form would take"):
            mdp.to_dense()
        return jaxdp.bellman_backup(mdp, values)

    with jax.enable_x64(True):
        program = jax.jit(sweep).lower(jax.ShapeDtypeStruct((size,), float)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 6 * 8 * size


def test_a_model_keeps_the_globals_that_it_was_built_with():
    prices = np.ones(2)

    def step(state, action, params):
        return [state], range(1, 2), tax * jnp.asarray(prices)[state] * params

    models = []
    for tax, prices[1] in (1, 1), (2, 1), (2, 3):  # noqa: B007
        models.append(FunctionMDP(step, 2, 1, 0.5, 1.0))
    models.append(models[0].replace(params=4.0))
    values = [jaxdp.value_iteration(model).values for model in models]
    np.testing.assert_allclose(values, [[2, 2], [4, 4], [4, 12], [8, 8]], atol=1e-6)


def test_a_float32_model_keeps_its_globals_under_jit():
    price = 1
    mdp = FunctionMDP(lambda s, a, p: (s, 1.0, price * p), 1, 1, 0.5, np.float32(1))
    price = 2
    values = jax.jit(lambda mdp: jaxdp.value_iteration(mdp).values)(mdp)
    np.testing.assert_allclose(values, [2], rtol=1e-4)


def rule_paying(reward):
    """The rule of a float64 model that stays put and pays ``reward(state)``. Nothing compiles."""
    with jax.enable_x64(True):
        step = {"step": lambda s, a, p: (s, 1.0, reward(s))}
        return trace_rule(step, S, 1, False, None, np.dtype(float))[0]


def rewards_of(mdp):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(lambda m: m.process().block(np.arange(S)).rewards[:, 0])(mdp))


PRICE = 1.0


def sell(state, action, params):
    return state, 1.0, PRICE


def test_a_copy_keeps_its_answer_or_fails_loudly(monkeypatch):
    mdp = FunctionMDP(sell, S, 1, 0.5)
    stored = pickle.dumps(mdp)
    assert_array_equal(rewards_of(pickle.loads(stored)), 1)
    monkeypatch.setitem(globals(), "PRICE", 2.0)
    assert_array_equal(rewards_of(copy.deepcopy(mdp)), 1)
    loaded = pickle.loads(stored)
    with pytest.raises(ValueError, match="step no longer computes what it did"):
        rewards_of(loaded)


def test_arrays_inside_an_inner_jit_count_and_are_copied():
    table, scale = np.ones(S), np.array(1.0)

    def step(state, action, params):
        return state, 1.0, jax.jit(lambda s: jnp.asarray(table)[s] * scale)(state)

    first = FunctionMDP(step, S, 1, 0.5)
    table[:], scale[...] = 2, 3
    assert_array_equal(rewards_of(FunctionMDP(step, S, 1, 0.5)), 6)
    assert_array_equal(rewards_of(first), 1)


def test_traced_values_that_are_closed_over_become_leaves():
    def build(price):
        paid = jax.jit(lambda s: price * s)
        mdp = FunctionMDP(lambda s, a, p: (s, 1.0, paid(s) + p), S, 1, 0.5, np.float32(0))
        return mdp.replace(params=np.float32(1))

    batch = jax.vmap(build)(np.array([2, 3], np.float32))
    assert_array_equal(rewards_of(batch[1]), 3 * np.arange(S) + 1)
    assert_array_equal(
        rewards_of(batch.replace(params=np.float32(0), batch_axes=0)[0]), 2 * np.arange(S)
    )
    slope = jax.jit(jax.grad(lambda price: lookahead(build(price).process()).sum()))(2.0)
    assert slope == np.arange(S).sum()


def test_widening_replays_the_float32_program():
    def step(state, action, keep):
        calls.append(state)
        return jnp.floor(keep * state).astype(int), 1.0, 0.0

    calls = []
    mdp = FunctionMDP(step, 11, 1, 0.9, np.float32(0.7))
    with jax.enable_x64(True):
        block = jax.jit(lambda m: m.widened().process().block(np.array([10])))(mdp)
    # In float64, ten times the float32 number 0.7 is just below 7.
    assert block.transitions.successors.item() == 7
    assert block.rewards.dtype == np.float64
    assert len(calls) == 1


def test_integers_become_float64_in_a_float64_model():
    def step(state, action, counts):
        smooth = jnp.sqrt(state) * 0.1 + jnp.log(state + 1) + state.astype(float) / 7
        return state, 1.0, smooth + state / 3 + counts[state] / 3

    n = np.arange(S)
    exact = np.sqrt(n) * 0.1 + np.log(n + 1) + n / 7 + 2 * n / 3
    assert_allclose(rewards_of(FunctionMDP(step, S, 1, 0.5, n.astype(np.int32))), exact, rtol=1e-14)


def test_float32_that_cannot_be_avoided_is_reported():
    def needs_int32(state):
        return lax.cond(state > 0, lambda: state, lambda: jnp.int32(1))

    for integer in needs_int32, lambda state: jnp.arange(S, dtype=jnp.int32)[state]:
        with pytest.warns(UserWarning, match=r"astype\(float\)"):
            rule_paying(lambda state, integer=integer: integer(state) / 3)
        advised = rule_paying(lambda state, integer=integer: integer(state).astype(float) / 3)
        assert "f32" not in str(advised.step.program)


@pytest.mark.filterwarnings("error")
def test_float32_data_is_not_reported():
    rule = rule_paying(lambda state: (np.ones(2, np.float32) * state).sum())
    assert rule.step.program.out_avals[2].dtype == np.float64


def elaborate(state, small=1e-300):
    total = lax.scan(lambda c, x: (c + x * small, x), 0.0, VALUES)[0]
    noise = jax.random.uniform(jax.random.fold_in(jax.random.key(0), state))
    return jax.nn.relu(total) + jnp.searchsorted(VALUES, noise) + jnp.zeros(S).at[state].add(1)[0]


def test_rules_are_compared_by_what_they_compute():
    rule, same = rule_paying(elaborate), rule_paying(lambda state: elaborate(state))
    assert rule.portable
    assert (rule, hash(rule), repr(rule)) == (same, hash(same), repr(same))
    other = rule_paying(lambda state: elaborate(state, np.nextafter(1e-300, 1).item()))
    assert rule != other
    assert rule.digest != other.digest
    assert rule_paying(lambda s: s - 2 * s) != rule_paying(lambda s: 2 * s - s)


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process():
    script = "from tests.test_models_function import *; print(rule_paying(elaborate).digest)"
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert shown.decode().strip() == rule_paying(elaborate).digest


def test_python_that_runs_later_is_compared_by_identity():
    straight = jax.custom_jvp(lambda x: jnp.floor(x))
    straight.defjvps(lambda tangent, result, x: tangent)
    backward = jax.custom_vjp(lambda x: x)
    backward.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))

    def on_host(x):
        return jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct((), float), x)

    for opaque in straight, backward, on_host:
        first, second = (rule_paying(lambda s, f=opaque: f(s * 1.0)) for _ in range(2))
        assert first == copy.deepcopy(first) != second
        assert first.digest == second.digest
        assert not first.portable


def test_a_derivative_attached_to_a_function_of_jax_counts():
    def rule_with(slope):
        floor = jax.custom_jvp(jnp.floor)
        floor.defjvps(lambda tangent, result, x: slope * tangent)
        return rule_paying(lambda state: floor(state * 1.0))

    assert rule_with(1.0) != rule_with(2.0)


@pytest.mark.parametrize(
    "reward", [lambda s: 1.0 if s else 0.0, lambda s: VALUES[s], lambda s: [1.0, 2.0][s]]
)
def test_python_control_flow_is_explained(reward):
    with pytest.raises(TypeError, match=r"step uses .* jnp\.where.*jaxdp\.from_successors"):
        rule_paying(reward)
