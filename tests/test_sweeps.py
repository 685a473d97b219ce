"""Sweeps give each member what building and solving it alone would."""

import functools
import itertools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status, archive, problems
from jaxdp.sweeps import SweepResult, building, chunks
from tests import reference

# Quicker to compile than the default, which the example runs.
sweep = functools.partial(jaxdp.sweep, solver=jaxdp.value_iteration)
ROOT = Path(__file__).parents[1]
DISCOUNTS = np.linspace(0.5, 0.99, 16)
CHANCES = np.linspace(0.1, 0.8, 8)
SMALL = {"discount": [0.5, 0.9], "chance": [0.1, 0.2, 0.7]}


def coin(discount, chance, xp=np):
    """State 0 pays 1 and stays with this chance; state 1 pays nothing for ever."""
    rows = xp.array([[1.0, 0.0], [0.0, 0.0]]), xp.array([[0.0, 1.0], [0.0, 0.0]])
    transitions = chance * rows[0] + (1 - chance) * rows[1] + xp.array([[0.0, 0.0], [0.0, 1.0]])
    return jaxdp.DenseMDP(transitions[:, None], xp.array([[1.0], [0.0]]), discount)


def coin_values(discount, chance):
    return 1 / (1 - np.outer(discount, chance))


def counted(build):
    calls = []

    def counting(**parameters):
        calls.append(parameters)
        return build(**parameters)

    return counting, calls


def plainly(build, **axes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "_LEAST_SWEEP", np.inf)
        return sweep(build, **axes)


def test_results_are_labelled_by_parameter():
    result = sweep(coin, **SMALL)
    assert result.shape == (2, 3) and result.converged.all() and not result.failures
    error = abs(result["values"][..., 0] - coin_values(*SMALL.values()))
    assert (error <= result.error_bound).all() and result["values"].dtype == np.float64
    assert result.sel(chance=0.1 + 0.6, discount=0.9)["values"][0] == result["values"][1, 2, 0]
    with pytest.raises(KeyError, match=r"chance is never 0\.3"):
        result.sel(chance=0.3)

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
    assert loaded.sel(text="007", named="mid")["echo"].item() == "007"
    np.testing.assert_allclose(loaded.sel(named="mid")["value"], 1 / 0.9, atol=1e-6)


def test_a_grid_world_is_vectorised_along_all_but_its_seed(monkeypatch):
    def world(discount, seed, slip):
        return problems.grid_world(problems.maze_map(3, 3, seed=seed), slip=slip, discount=discount)

    monkeypatch.setattr(chunks, "CHUNK_MEMBERS", 50)  # so that the last box is padded
    build, calls = counted(world)
    axes = {"discount": DISCOUNTS, "seed": [0, 1], "slip": CHANCES}
    result = sweep(build, **axes)
    assert len(calls) < result.status.size / 5
    models = jaxdp.stack(itertools.starmap(world, itertools.product(*axes.values())))
    tables = reference.effective(models.transitions, models.rewards, np.asarray(models.terminal))
    exact = reference.optimal_values(*tables, models.discount).reshape(16, 2, 8, 9)
    assert (abs(result["values"] - exact).max(-1) <= result.error_bound).all()
    assert result.error_bound.max() <= 1e-6


def test_vectorised_float32_keeps_a_discount_near_one_exact():
    discounts = 1 - np.logspace(-1, -5, 16)
    build, calls = counted(functools.partial(coin, xp=jnp))
    result = sweep(build, discount=discounts, chance=np.linspace(0.125, 1, 8))
    assert len(calls) < 16 and result["values"].dtype == np.float32
    error = abs(result["values"][..., 0] - coin_values(discounts, result.axes["chance"]))
    assert (error <= result.error_bound).all()


def test_vectorised_failures_read_as_plain_ones():
    axes = {"discount": [*DISCOUNTS[:15], 1.5], "chance": [*CHANCES[:7], -0.5]}
    build, calls = counted(lambda **parameters: coin(**parameters).replace(episodic=True))
    with pytest.warns(RuntimeWarning, match=r"23 of 128 members failed\n.*chance=-0.5: ValueError"):
        vectorised, count, plain = sweep(build, **axes), len(calls), plainly(build, **axes)
    assert count < 40 and vectorised.errors == plain.errors
    assert "discount is 1.5" in vectorised.sel(discount=1.5, chance=0.1).failures[0].reason
    np.testing.assert_allclose(vectorised["values"], plain["values"], rtol=1e-12)
    assert np.isnan(plain["values"][15]).all() and (plain["policy"][15] == -1).all()


def test_what_tracing_would_change_is_built_plainly():
    def checked(discount, chance):
        if not isinstance(chance, jax.core.Tracer) and chance > 0.75:
            raise ValueError("too likely")
        return coin(discount, chance)

    with pytest.warns(RuntimeWarning, match="16 of 128"):
        sweep(checked, discount=DISCOUNTS, chance=CHANCES)

    rng = np.random.default_rng(0)
    drawn = sweep(lambda run, again: coin(0.9, rng.random()), run=range(16), again=range(8))
    assert len(np.unique(drawn["values"][..., 0])) == 128


@pytest.mark.parametrize("shaped", [abs, jax.nn.relu], ids=["compiled", "stepwise"])
def test_each_box_keeps_its_own_constants(shaped):
    def scaled(discount, chance, share):
        return coin(discount, shaped(chance * float(share)), xp=jnp)

    build, calls = counted(scaled)
    result = sweep(build, discount=DISCOUNTS, chance=CHANCES, share=["1", "0.5"])
    assert len(calls) < 20
    for share in 1, 0.5:
        found = result.sel(share=str(share))["values"][..., 0]
        np.testing.assert_allclose(found, coin_values(DISCOUNTS, share * CHANCES), rtol=1e-4)


def leaky_step(state, action, chance):
    return jnp.array([0]), jnp.array([chance]), 1.0


@pytest.mark.parametrize("closure", [False, True])
def test_function_models(closure):
    def build(discount, chance):
        if closure:
            step = lambda state, action, _: leaky_step(state, action, chance)  # noqa: E731
            return jaxdp.FunctionMDP(step, 1, 1, discount, episodic=True)
        return jaxdp.FunctionMDP(leaky_step, 1, 1, discount, chance, episodic=True)

    build, calls = counted(build)
    result = sweep(build, discount=DISCOUNTS, chance=CHANCES)
    assert len(calls) < 16
    np.testing.assert_allclose(result["values"][..., 0], coin_values(DISCOUNTS, CHANCES), atol=1e-6)


def test_each_shape_reaches_the_solver_with_one_batch_size(monkeypatch):
    def build(reward, size):
        return jaxdp.DenseMDP(np.eye(size)[:, None], np.full((size, 1), float(reward)), 0.5)

    def solver(batch):
        shapes.append((batch.batch_shape, batch.num_states))
        return jaxdp.value_iteration(batch)

    shapes = []
    monkeypatch.setattr(chunks, "CHUNK_MEMBERS", 4)
    result = sweep(build, solver=solver, reward=range(7), size=[1, 3])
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
    ],
)
def test_mistakes_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        sweep(coin, **arguments)


def test_time_limit_and_interrupt_resume_from_the_checkpoint(tmp_path, monkeypatch, capsys):
    def build(discount, chance):
        if (discount, chance) in interrupts:
            raise KeyboardInterrupt
        return coin(discount, chance)

    interrupts = []
    monkeypatch.setattr(chunks, "CHUNK_MEMBERS", 1)
    run = functools.partial(sweep, build, checkpoint=tmp_path / "file", **SMALL)
    with pytest.warns(RuntimeWarning, match="ran out of time"):
        assert (run(time_limit=0).status.ravel()[1:] == Status.TIME_LIMIT).all()
    interrupts.append((0.9, 0.2))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert archive.read(tmp_path / "file", "sweep checkpoint")["members"].tolist() == [0, 1, 2, 3]
    interrupts.clear()
    np.testing.assert_array_equal(run(progress=True)["values"], sweep(coin, **SMALL)["values"])
    assert "6/6" in capsys.readouterr().err


def test_another_sweeps_checkpoint_is_refused_and_kept(tmp_path):
    def scaled(factor):
        return lambda discount, chance: coin(discount, chance * factor * settings["factor"])

    def state(number):
        return lambda solution: solution.values[number]

    path, settings = tmp_path / "file", {"factor": 1}
    same = {"checkpoint": path, "summary": state(0), **SMALL}
    first = sweep(scaled(1), **same)
    np.testing.assert_array_equal(sweep(scaled(1), **same)["summary"], first["summary"])
    written = path.read_bytes()
    changes = {"chance": [0.1, 0.2, 0.6]}, {"summary": state(1)}, {"tol": 0.1}
    for change in (*changes, {"solver": jaxdp.policy_iteration}):
        with pytest.raises(ValueError, match="checkpoint of another"):
            sweep(scaled(1), **same | change)
    with pytest.raises(ValueError, match="checkpoint of another"):
        sweep(scaled(0.5), **same)
    settings["factor"] = 0.5
    with pytest.raises(ValueError, match="different model"):
        sweep(scaled(1), **same)
    assert path.read_bytes() == written


@pytest.mark.parametrize(
    ("form", "build"),
    [
        ("dense", problems.forest),
        ("sparse", functools.partial(problems.tandem_queue, 1, sparse=True)),
    ],
)
def test_version_1_checkpoints_still_resume(form, build, tmp_path):
    path = shutil.copy(ROOT / f"tests/fixtures/sweep_checkpoint_{form}_v1.npz", tmp_path)
    # With no time to solve anything, the answers can only come from the file.
    assert sweep(build, checkpoint=path, time_limit=0, discount=[0.5, 0.9]).converged.all()


def slow_coin(discount, chance):
    time.sleep(0.05)
    return coin(discount, chance)


LONG = {"discount": [0.5, 0.9], "chance": np.linspace(0, 1, 30)}


def test_a_killed_sweep_resumes(tmp_path):
    path = tmp_path / "file"
    script = (
        "import sys; from tests.test_sweeps import *; chunks.CHUNK_MEMBERS = 6; "
        "sweep(slow_coin, checkpoint=sys.argv[1], **LONG)"
    )

    def saved():
        return len(archive.read(path, "sweep checkpoint")["members"]) if path.exists() else 0

    with subprocess.Popen([sys.executable, "-c", script, path], cwd=ROOT) as process:
        while not saved() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 0 < saved() < 60
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_MEMBERS", 6)
        patch.setattr(time, "sleep", lambda _: None)
        resumed, whole = sweep(slow_coin, checkpoint=path, **LONG), sweep(coin, **LONG)
    for name, array in whole.to_arrays().items():
        np.testing.assert_array_equal(resumed.to_arrays()[name], array, strict=True)
