"""Sweeps give each member what building and solving it alone would."""

import functools
import itertools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status, archive, problems
from jaxdp.sweeps import CHECKPOINT_KINDS, SweepResult, chunks, results_so_far, worker
from tests import reference

# Quicker to compile than the default, which the example runs.
sweep = functools.partial(jaxdp.sweep, solver=jaxdp.value_iteration)
ROOT = Path(__file__).parents[1]
DISCOUNTS = np.linspace(0.5, 0.99, 16)
CHANCES = np.linspace(0.1, 0.8, 8)
SMALL = {"discount": [0.5, 0.9], "chance": [0.1, 0.2, 0.7]}


def coin(discount, chance):
    """State 0 pays 1 and stays with this chance; state 1 pays nothing for ever."""
    rows = np.array([[1.0, 0.0], [0.0, 0.0]]), np.array([[0.0, 1.0], [0.0, 0.0]])
    transitions = chance * rows[0] + (1 - chance) * rows[1] + np.array([[0.0, 0.0], [0.0, 1.0]])
    return jaxdp.DenseMDP(transitions[:, None], np.array([[1.0], [0.0]]), discount)


def coin_values(discount, chance):
    return 1 / (1 - np.outer(discount, chance))


def counted(build):
    calls = []

    def counting(**parameters):
        calls.append(parameters)
        return build(**parameters)

    return counting, calls


def paying(reward, discount=0.5):
    """One state, worth reward / (1 - discount)."""
    return jaxdp.DenseMDP(np.ones((1, 1, 1)), np.asarray(reward, float)[..., None, None], discount)


def so_far(path):
    return results_so_far(*archive.read_any(path, CHECKPOINT_KINDS))


def assert_same(result, other):
    assert result.to_arrays().keys() == other.to_arrays().keys()
    for name, array in other.to_arrays().items():
        np.testing.assert_array_equal(result.to_arrays()[name], array, strict=True)


@pytest.fixture
def solved(monkeypatch):
    """The numbers of the members that reach the solver."""
    members, solve = [], worker.Worker.solve

    def watched(self, chunk):
        members.extend(number for piece in chunk for number in piece.members.ravel().tolist())
        solve(self, chunk)

    monkeypatch.setattr(worker.Worker, "solve", watched)
    return members


def test_results_are_labelled_by_parameter():
    result = sweep(coin, **SMALL)
    assert result.shape == (2, 3) and result.converged.all() and not result.failures
    error = abs(result["values"][..., 0] - coin_values(*SMALL.values()))
    assert (error <= result.error_bound).all() and result["values"].dtype == np.float64
    assert result.sel(chance=0.1 + 0.6, discount=0.9)["values"][0] == result["values"][1, 2, 0]
    with pytest.raises(KeyError, match=r"chance is never 0\.3"):
        result.sel(chance=0.3)
    with pytest.raises(TypeError, match="one value of chance"):
        result.sel(chance=SMALL["chance"])

    table = result.to_pandas()
    assert table[["discount", "chance"]].values.tolist() == [
        list(pair) for pair in itertools.product(*SMALL.values())
    ]
    assert (table.status == "CONVERGED").all()
    data = result.to_xarray()
    assert data["policy"].dims == ("discount", "chance", "state")
    assert data["values"].sel(discount=0.9, chance=0.2)[0] == table["values"][4][0]


def test_labels_of_any_values_survive_as_plain_arrays(tmp_path):
    result = sweep(
        lambda text, named, mixed, table, seed: coin(0.5, named),
        text=["007", "ε"],
        named={"low": 0.1, "mid": 0.2, "high": 0.7},
        mixed=[None],
        table=[np.eye(2)],
        seed=[2**70],
        summary=lambda solution, text: {"value": solution.values[0], "echo": text},
    )
    archive.write(tmp_path / "file", "sweep", result.to_arrays())
    loaded = SweepResult.from_arrays(archive.read(tmp_path / "file", "sweep"))
    labels = [axis.tolist() for axis in loaded.axes.values()]
    assert labels == [["007", "ε"], ["low", "mid", "high"], ["None"], [0], [str(2**70)]]
    assert loaded.sel(text="007", named="mid", mixed=None)["echo"].item() == "007"
    np.testing.assert_allclose(loaded.sel(named="mid")["value"], 1 / 0.9, atol=1e-6)


def test_build_gets_each_members_own_python_values_once():
    def reward(price, stock):
        return (price > 1.05) + (stock < 3) + round(price, 2) + {"7": 50}.get(str(stock), 0)

    build, calls = counted(lambda price, stock: paying(reward(price, stock)))
    prices, stocks = np.arange(1000, 1080, 5) / 1000, np.arange(8)
    result = sweep(build, price=prices, stock=stocks)
    members = list(itertools.product(prices.tolist(), stocks.tolist()))
    assert [tuple(call.values()) for call in calls] == members
    assert {tuple(map(type, call.values())) for call in calls} == {(float, int)}
    exact = [2 * reward(*member) for member in members]
    assert (abs(result["values"].ravel() - exact) <= result.error_bound.ravel()).all()


def test_batched_axes_arrive_as_arrays_that_broadcast(monkeypatch):
    def world(discount, seed, slip):
        return problems.grid_world(problems.maze_map(3, 3, seed=seed), slip=slip, discount=discount)

    monkeypatch.setattr(chunks, "CHUNK_MEMBERS", 64)
    build, calls = counted(world)
    axes = {"discount": DISCOUNTS, "seed": [0, 1], "slip": CHANCES}
    result = sweep(build, batched=("slip", "discount"), **axes)
    shapes = [tuple(map(np.shape, call.values())) for call in calls]
    assert shapes == [((1, 1), (), (1, 1)), *[((16, 1), (), (1, 4))] * 2] * 2
    models = jaxdp.stack(itertools.starmap(world, itertools.product(*axes.values())))
    tables = reference.effective(models.transitions, models.rewards, np.asarray(models.terminal))
    exact = reference.optimal_values(*tables, models.discount).reshape(16, 2, 8, 9)
    assert (abs(result["values"] - exact).max(-1) <= result.error_bound).all()
    assert result.error_bound.max() <= 1e-6


def test_batched_members_fail_alone():
    with pytest.warns(RuntimeWarning, match=r"2 of 4 members failed\n.*discount=1.5.*ValueError"):
        result = sweep(paying, batched="discount", discount=[1.5, 0.5], reward=[1, 2])
    np.testing.assert_allclose(result["values"][..., 0], [[np.nan, np.nan], [2, 4]], atol=1e-6)
    assert (result["policy"][0] == -1).all()


def leaky_step(state, action, chance):
    return jnp.array([0]), jnp.array([chance]), 1.0


@pytest.mark.parametrize("closure", [False, True])
def test_function_models(closure):
    def build(discount, chance):
        if closure:
            step = lambda state, action, _: leaky_step(state, action, chance)  # noqa: E731
            return jaxdp.FunctionMDP(step, 1, 1, discount, episodic=True)
        return jaxdp.FunctionMDP(leaky_step, 1, 1, discount, chance, episodic=True)

    result = sweep(build, discount=[0.5], chance=[0.25, 0.5])
    np.testing.assert_allclose(result["values"][..., 0], coin_values(0.5, [0.25, 0.5]), atol=1e-5)


def test_each_shape_reaches_the_solver_in_its_own_chunks(monkeypatch):
    def build(reward, size):
        return jaxdp.DenseMDP(np.eye(size)[:, None], np.full((size, 1), float(reward)), 0.5)

    def solver(batch):
        shapes.append((batch.batch_shape, batch.num_states))
        return jaxdp.value_iteration(batch)

    shapes = []
    monkeypatch.setattr(chunks, "CHUNK_MEMBERS", 4)
    result = sweep(build, solver=solver, reward=range(8), size=[1, 3])
    assert sorted(shapes) == [((4,), 1)] * 2 + [((4,), 3)] * 2
    np.testing.assert_allclose(result["values"][5], [[10, np.nan, np.nan], [10, 10, 10]])
    assert result["policy"][5].tolist() == [[0, -1, -1], [0, 0, 0]]


def test_members_fail_alone_at_any_stage():
    def solver(batch):
        if (np.asarray(batch.discount) == 0.5).any():
            raise ValueError("not this one")
        return jaxdp.value_iteration(batch, max_iterations=np.where(batch.discount > 0.6, 1, 99))

    def summary(solution, chance):
        return {"first": solution.values[0], "count": 1 // int(chance * 5)}

    with pytest.warns(RuntimeWarning, match="5 of 6"):
        axes = {"discount": [0.5, 0.6, 0.9], "chance": [0.1, 0.2]}
        result = sweep(coin, solver=solver, summary=summary, **axes)
    reasons = [failure.reason.split()[0] for failure in result.failures]
    assert reasons == ["ValueError:"] * 2 + ["ZeroDivisionError:"] + ["reached"] * 2
    assert result.failures[2].parameters == {"discount": 0.6, "chance": 0.1}
    np.testing.assert_array_equal(result["count"].ravel(), [np.nan] * 3 + [1] + [np.nan] * 2)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, ValueError, "at least one axis"),
        ({"discount": 0.9, "chance": [0.1]}, TypeError, "discount must be a sequence"),
        ({"discount": [], "chance": [0.1]}, ValueError, "discount is empty"),
        ({"discount": [0.9]}, TypeError, "missing a required argument: 'chance'"),
        ({"discount": range(10**9), "chance": range(10**9)}, ValueError, "would take"),
        ({"discount": [2, 3], "chance": [0.1]}, ValueError, "discount is 2"),
        ({"discount": [[0.1, 0.2]], "chance": [0.1]}, ValueError, "one model, not a batch"),
        ({**SMALL, "summary": lambda s: s.value}, AttributeError, "value"),
        ({**SMALL, "summary": lambda s: None}, TypeError, "must return numbers"),
        ({**SMALL, "summary": lambda s: {"chance": 1}}, ValueError, "name of an axis"),
        ({**SMALL, "tol": -1}, ValueError, "tol must be positive"),
        ({**SMALL, "batched": ["slip"]}, ValueError, "batched must name some of the axes"),
        ({**SMALL, "batched": True}, ValueError, "batched must name some of the axes"),
        ({"discount": [None], "chance": [0], "batched": "discount"}, TypeError, "no array of num"),
        ({**SMALL, "batched": "chance"}, ValueError, r"returned the batch shape \(\)"),
        ({**SMALL, "checkpoint_tag": "v1"}, ValueError, "needs checkpoint=path"),
    ],
)
def test_mistakes_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        sweep(coin, **arguments)


@pytest.mark.parametrize("tag", [None, "v1"])
def test_time_limit_and_interrupt_resume(tag, tmp_path, monkeypatch, capsys, solved):
    def build(discount, chance):
        if (discount, chance) in interrupts:
            raise KeyboardInterrupt
        return coin(discount, chance)

    interrupts, path = [], tmp_path / "file"
    monkeypatch.setattr(chunks, "CHUNK_MEMBERS", 1)
    run = functools.partial(sweep, build, checkpoint=path, checkpoint_tag=tag, **SMALL)
    with pytest.warns(RuntimeWarning, match="ran out of time"):
        assert (run(time_limit=0).status.ravel()[1:] == Status.TIME_LIMIT).all()
    interrupts.append((0.9, 0.2))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert so_far(path).converged.tolist() == [[True] * 3, [True, False, False]]
    interrupts.clear()
    solved.clear()
    resumed = run(progress=True)
    assert solved == [4, 5] and "6/6" in capsys.readouterr().err
    for result in resumed, so_far(path), run(time_limit=0):
        assert_same(result, sweep(coin, **SMALL))
    assert list(tmp_path.iterdir()) == [path]


def test_a_resumed_sweep_follows_every_edit_and_solves_only_new_models(tmp_path, solved):
    prices, config = {"tea": 1, "jam": 2, "oil": 3, "rye": 4}, {"scale": 1}

    def run():
        solved.clear()
        result = sweep(
            lambda item: paying(prices[item]),
            item=list(prices),
            summary=lambda solution: config["scale"] * solution.values[0],
            checkpoint=tmp_path / "file",
        )
        exact = [2 * price * config["scale"] for price in prices.values()]
        for found in result, so_far(tmp_path / "file"):
            np.testing.assert_allclose(found["summary"], exact, atol=1e-5)
        return solved

    assert run() == [0, 1, 2, 3] and run() == []
    prices["oil"] = 30
    assert run() == [2]
    config["scale"] = -1
    assert run() == []
    prices.update(oil=3, fig=5)
    assert run() == [4]


def test_each_member_has_its_own_named_goal(tmp_path):
    def build(member):
        labels = jaxdp.Labels("abc", ["go"], {"goal": np.arange(3) == goals[member]})
        return jaxdp.DenseMDP([[[0, 0.25, 0.75]], [[0, 1, 0]], [[0, 0, 1]]], [[0]] * 3).with_labels(
            labels
        )

    solver = functools.partial(jaxdp.reach_probability, goal="goal")
    for goals in [1, 2], [2, 1]:
        result = sweep(build, solver=solver, member=[0, 1], checkpoint=tmp_path / "file")
        np.testing.assert_allclose(result["values"][:, 0], np.take([0, 0.25, 0.75], goals), 1e-5)
    with pytest.raises(ValueError, match="named sets of states"):
        solver(jaxdp.stack([build(0), build(1)]))


def test_batched_sweeps_resume(tmp_path, solved):
    run = functools.partial(
        sweep, paying, batched="discount", discount=[0.5, 0.75], checkpoint=tmp_path / "file"
    )
    run(reward=[1])
    solved.clear()
    np.testing.assert_allclose(run(reward=[3, 1])["values"][..., 0], [[6, 2], [12, 4]], atol=1e-5)
    assert solved == [0, 2]


def test_only_the_unfinished_part_of_a_batch_is_solved(tmp_path, solved):
    discounts = np.array([0.5, 2, 0.75])
    same = {"batched": "n", "n": range(3), "checkpoint": tmp_path / "file", "checkpoint_tag": "v1"}
    with pytest.warns(RuntimeWarning, match="1 of 3"):
        sweep(lambda n: paying(1, discounts[n]), **same)
    discounts[1] = 0.9
    solved.clear()
    result = sweep(lambda n: paying(1, discounts[n]), **same)
    np.testing.assert_allclose(result["values"][:, 0], [2, 10, 4], atol=1e-5)
    assert solved == [1]


def test_a_changed_solver_solves_again(tmp_path, solved):
    def build(discount):
        return jaxdp.DenseMDP(np.ones((1, 2, 1)), [[1.0, 2.0]], discount)

    def following(action):
        return functools.partial(jaxdp.evaluate_policy, policy=np.array([action]))

    run = functools.partial(sweep, build, discount=[0.5], checkpoint=tmp_path / "file")
    changes = [
        {},
        {"tol": 0.1},
        {"max_iterations": 99},
        *({"solver": following(a)} for a in (0, 1)),
    ]
    for change, exact in zip(changes * 2, [4, 4, 4, 2, 4] * 2, strict=True):
        result = run(**change)
        assert abs(result["values"] - exact) <= result.error_bound
    assert len(solved) == len(changes)

    @functools.wraps(jaxdp.value_iteration)
    def own(mdp, **options):
        return following(action)(mdp)

    for action in 0, 1:
        with pytest.warns(RuntimeWarning, match="cannot tell whether its solver has changed"):
            np.testing.assert_allclose(run(solver=own)["values"], 2 + 2 * action, atol=1e-5)
    solved.clear()
    assert_same(*(run(solver=own, checkpoint_tag="v1") for _ in range(2)))
    assert solved == [0]


def test_a_tag_skips_building_and_another_tag_keeps_the_old_file(tmp_path):
    build, calls = counted(paying)
    path = tmp_path / "study.npz"
    run = functools.partial(sweep, build, checkpoint=path, reward=[1, 2], discount=[0.5, 2])
    with pytest.warns(RuntimeWarning, match="2 of 4"):
        first = run(checkpoint_tag="v1")
        calls.clear()
        assert_same(run(checkpoint_tag="v1"), first)
        assert [call["discount"] for call in calls] == [2, 2]  # exceptions are tried again
        assert_same(so_far(path), first)
        written = path.read_bytes()
        run(checkpoint_tag="v2")
        assert len(calls) == 6 and (tmp_path / "study.old1.npz").read_bytes() == written
        changed = run(checkpoint_tag="v2", reward=[3, 4])
    np.testing.assert_allclose(changed["values"][:, 0, 0], [6, 8], atol=1e-5)


def test_another_kind_of_file_is_refused_and_kept(tmp_path):
    jaxdp.save(path := tmp_path / "file", paying(1))
    with pytest.raises(ValueError, match="holds a DenseMDP"):
        sweep(paying, reward=[1], checkpoint=path)
    assert jaxdp.load(path).num_states == 1


@pytest.mark.parametrize(
    ("form", "build"),
    [
        ("dense", problems.forest),
        ("sparse", functools.partial(problems.tandem_queue, 1, sparse=True)),
    ],
)
def test_version_1_checkpoints_open_and_are_completed(form, build, tmp_path):
    fixture = ROOT / f"tests/fixtures/sweep_checkpoint_{form}_v1.npz"
    old = so_far(path := shutil.copy(fixture, tmp_path / "study.npz"))
    result = sweep(build, checkpoint=path, discount=[0.5, 0.9])
    assert old.axes["member"].tolist() == [0, 1] and old.converged.all()
    assert (old.error_bound + result.error_bound >= abs(old["values"] - result["values"]).T).all()
    assert_same(so_far(path), result)
    assert (tmp_path / "study.old1.npz").read_bytes() == fixture.read_bytes()


def test_an_unfinished_version_1_checkpoint_opens_whole():
    # Of rewards 1 to 6 with discount 0.5, build refused the second, and Ctrl-C came at the fifth.
    old = so_far(ROOT / "tests/fixtures/sweep_checkpoint_unfinished_v1.npz")
    assert old.axes["member"].tolist() == [0, 2, 3] and old.converged.all()
    assert (abs(old["value"] - [2, 6, 8]) <= old.error_bound).all()
    assert old["name"].tolist() == ["001", "003", "004"]


def slow_coin(discount, chance):
    time.sleep(0.05)
    return coin(discount, chance)


LONG = {"discount": [0.5, 0.9], "chance": np.linspace(0, 1, 30)}


@pytest.mark.slow
def test_a_killed_sweep_resumes(tmp_path):
    path = tmp_path / "file"
    script = (
        "import sys; from tests.test_sweeps import *; chunks.CHUNK_MEMBERS = 6; "
        "sweep(slow_coin, checkpoint=sys.argv[1], **LONG)"
    )

    def saved():
        return so_far(path).converged.sum() if path.exists() else 0

    with subprocess.Popen([sys.executable, "-c", script, path], cwd=ROOT) as process:
        while not saved() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 0 < saved() < 60
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_MEMBERS", 6)
        patch.setattr(time, "sleep", lambda _: None)
        resumed, whole = sweep(slow_coin, checkpoint=path, **LONG), sweep(coin, **LONG)
    assert_same(resumed, whole)
