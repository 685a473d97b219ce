import dataclasses
import datetime
import decimal
import os
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxdp
from jaxdp import archive
from jaxdp.learning import Experience
from jaxdp.models.labels import Labels
from jaxdp.sweeps import SweepResult

FIXTURES = Path(__file__).parent / "fixtures"


def dense(dtype=np.float64, discount=0.9, **options):
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(3), (3, 2)).astype(dtype)
    return jaxdp.DenseMDP(transitions, rng.normal(size=(3, 2)).astype(dtype), discount, **options)


def ragged():
    size = 3000
    matrix = sparse.vstack([np.full((1, size), 1 / size), sparse.eye_array(size - 1, size)])
    mdp = jaxdp.SparseMDP.from_scipy(matrix.tocsr(), np.ones((size, 1)), 0.9)
    assert mdp.overflow is not None
    return mdp


MODELS = {
    "dense": dense,
    "float32": lambda: dense(np.float32, 0.99999),
    "float32 discounts": lambda: dense(np.float32, np.linspace(0, 1, 1000)),
    "masks": lambda: dense(terminal=[0, 0, 1], feasible=[[1, 0], [1, 1], [0, 0]]),
    "episodic": lambda: jaxdp.DenseMDP([[[0.5]]], [3], 1.0, episodic=True, reward_per="state"),
    "shared": lambda: dense().replace(rewards=np.ones((4, 1, 3, 2)), discount=[0.5, 0.6]),
    "sparse": lambda: (
        dense().replace(rewards=np.ones((3, 2, 3)), reward_per="transition").to_sparse()
    ),
    "padded": lambda: jaxdp.stack([dense().to_sparse(), jaxdp.DenseMDP([[[1]]], [[1]], 0.5)]),
    "ragged": ragged,
}


def assert_identical(loaded, original):
    assert jax.tree.structure(loaded) == jax.tree.structure(original)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(original), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_models_come_back_bit_for_bit(build, path):
    jaxdp.save(path, build())
    assert os.listdir(path.parent) == ["saved"]
    assert_identical(jaxdp.load(path), build())


def test_solutions_come_back_with_their_optional_fields(path):
    plain = jaxdp.Solution(
        np.float32([1, 2]), np.int32([0, 1]), np.float32(0), np.int32(3), np.True_, np.int8(0)
    )
    optional = [field.name for field in dataclasses.fields(plain) if field.default is None]
    full = plain.replace(**dict.fromkeys(optional, np.ones(2)) | {"labels": Labels("ab", "xy")})
    for solution in (plain, full):
        jaxdp.save(str(path), solution)
        assert_identical(jaxdp.load(str(path)), solution)


def test_labels_keep_their_types(path):
    names = [
        ["007", 7, "7"],
        [1.5, float("inf"), 2**70],
        [True, None, "NaN"],
        ["", "é\0", b"\xff"],
        [(1, ("a", 2.0)), (), decimal.Decimal("1.10")],
        [frozenset({(2, "b")}), frozenset(), frozenset({1, 2})],
        [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2)],
        [pd.Timestamp("2020-01-02"), pd.Period("2020Q1"), pd.Interval(0.5, 1.0)],
    ]
    for states in names:
        jaxdp.save(path, dense().with_labels(Labels(states, "xy")))
        assert repr(jaxdp.load(path).labels.states) == repr(tuple(states))
    with pytest.raises(TypeError, match="cannot be saved"):
        jaxdp.save(path, dense().with_labels(Labels([1, 2, object()], "xy")))


def test_numpy_alone_reads_a_file(path):
    jaxdp.save(path, dense())
    with np.load(path, allow_pickle=False) as file:
        assert (file["jaxdp_kind"], file["jaxdp_version"]) == ("DenseMDP", 1)
        np.testing.assert_array_equal(file["transitions"], dense().transitions)


def test_a_truncated_or_damaged_file_never_gives_another_model(path):
    jaxdp.save(path, dense())
    whole = path.read_bytes()
    for size in range(0, len(whole), 17):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            jaxdp.load(path)
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = jaxdp.load(path)
        except ValueError:
            continue
        assert_identical(loaded, dense())


def test_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "other.npz"
    header = {"jaxdp_kind": "DenseMDP", "jaxdp_version": 1}
    for entries, message in [
        ({"values": [1, 2]}, "not a jaxdp file"),
        (header | {"jaxdp_version": 2}, "version 2.*upgrade"),
        (header | {"jaxdp_kind": "checkpoint"}, "holds a checkpoint"),
        (header, "not hold a valid DenseMDP"),
        (header | {"rewards": np.array([{}])}, "allow_pickle"),
    ]:
        np.savez(path, **entries)
        with pytest.raises(ValueError, match=message):
            jaxdp.load(path)
    path.write_text("state,action\n")
    with pytest.raises(ValueError, match="not a jaxdp file"):
        jaxdp.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    jaxdp.save(path, dense())
    with pytest.raises(ValueError, match="allow_pickle"):
        archive.write(path, "DenseMDP", {"fine": np.ones(9), "pickled": np.array([{}])})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jaxdp.save(path, dense(discount=0.5))
    assert os.listdir(path.parent) == ["saved"]
    assert_identical(jaxdp.load(path), dense())


def test_overwriting_keeps_links_and_permissions(path):
    path.touch(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    jaxdp.save(link, dense())
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_identical(jaxdp.load(path), dense())


def test_what_cannot_be_saved(path):
    with pytest.raises(TypeError, match="not dict"):
        jaxdp.save(path, {})
    with pytest.raises(TypeError, match="path comes first"):
        jaxdp.save(dense(), path)
    with pytest.raises(FileNotFoundError, match="no directory"):
        jaxdp.save(path / "below", dense())


def sweep_result():
    axes = {"code": np.array(["007", "7"]), "file": np.float32([0.5])}
    outputs = {"a/b": np.float32([[1], [np.nan]])}
    status, bounds = np.int8([[0], [3]]), np.array([[1e-7], [np.inf]])
    return SweepResult(axes, outputs, status, bounds, np.int32([[4], [0]]), {(1, 0): "no model"})


def test_sweep_results_come_back(path):
    jaxdp.save(path, sweep_result())
    for loaded in (jaxdp.load(path), jaxdp.load(FIXTURES / "sweep_v1.npz")):
        np.testing.assert_equal(vars(loaded), vars(sweep_result()))
        assert loaded["a/b"].dtype == loaded.axes["file"].dtype == np.float32


def test_version_1_models_and_solutions_stay_readable():
    for name, cls in (("dense", jaxdp.DenseMDP), ("sparse", jaxdp.SparseMDP)):
        mdp = jaxdp.load(FIXTURES / f"{name}_v1.npz")
        assert (type(mdp), mdp.discount, mdp.labels) == (cls, 0.95, Labels(["007", 7], "ab"))
        assert mdp.to_dense().transitions.tolist() == [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]
        assert mdp.rewards.tolist() == [[5, 10], [-1, -np.inf]]
    solution = jaxdp.load(FIXTURES / "solution_v1.npz")
    np.testing.assert_allclose(solution.values, [-60 / 7, -20], atol=1e-6)
    assert solution.to_pandas().loc["007", "action"] == "a"


def test_an_experience_comes_back_from_a_file_and_from_an_old_pickle(path):
    pickled = pickle.loads((FIXTURES / "experience_v1.pickle").read_bytes())
    jaxdp.save(path, pickled)
    for counts in (pickled, jaxdp.load(path)):
        assert counts.labels == Labels(["new", "worn", 7], ["run", "fix"]) and not counts.minimize
        assert counts.visits.tolist() == [[4, 0], [0, 1], [0, 0]]
        assert counts.transitions.toarray()[[0, 3]].tolist() == [[0, 2, 1], [0, 1, 0]]
        assert (counts + pickled).endings[0, 0] == 2
        rewards = counts.to_mdp(0.9, untried="uniform").rewards
        np.testing.assert_array_equal(rewards, np.float32([[3, 0], [0, -1], [0, 0]]), strict=True)

    jaxdp.save(path, Experience(3, 2, minimize=True))
    empty = jaxdp.load(path)
    assert (empty.minimize, empty.labels, empty.visits.sum()) == (True, None, 0)


def test_a_loaded_experience_is_checked(path):
    entries = Experience(2, 1).add(0, 0, 1.0, 1).to_arrays()
    for change in ({"counts": [-1]}, {"transitions": [[0, 1, 0]]}, {"reward_sums": [1.0]}):
        archive.write(path, "Experience", entries | change)
        with pytest.raises(ValueError, match="not hold a valid Experience"):
            jaxdp.load(path)


def test_a_model_of_costs_comes_back(path):
    jaxdp.save(path, dense(minimize=True))
    loaded = jaxdp.load(path)
    assert loaded.minimize is True
    np.testing.assert_array_equal(loaded.rewards, dense().rewards)


def test_a_sweep_checkpoint_opens_as_the_results_so_far():
    result = jaxdp.load(FIXTURES / "sweep_checkpoint_dense_v1.npz")
    np.testing.assert_allclose(result.sel(member=1)["values"], [26.244, 29.484, 33.484], atol=1e-3)


def reloaded(tmp_path, item):
    jaxdp.save(tmp_path / "item.npz", item)
    back = jaxdp.load(tmp_path / "item.npz")
    assert type(back) is type(item)
    return back


def test_a_robust_solution_keeps_its_worst_case(tmp_path):
    solution = jaxdp.robust_value_iteration(jaxdp.problems.forest(), l1=0.1)
    back = reloaded(tmp_path, solution)
    np.testing.assert_array_equal(back.values, solution.values)
    np.testing.assert_allclose(jaxdp.solve(back.worst_case).values, solution.values, atol=1e-5)
    assert reloaded(tmp_path, solution.replace(worst_case=None)).worst_case is None


def test_a_constrained_solution_is_saved_whole(tmp_path):
    solution = jaxdp.solve_constrained(
        jaxdp.problems.forest(), np.eye(2)[[0, 0, 0]][None], [5.0], 0
    )
    np.testing.assert_equal(vars(reloaded(tmp_path, solution)), vars(solution))


def test_a_model_of_rates_is_saved_whole(tmp_path):
    rates = np.array([[[0.0, 2.0]], [[3.0, 0.0]]])
    back = reloaded(tmp_path, jaxdp.from_rates(rates, [[1.0], [0.0]], discount_rate=1.0))
    # 3 v₀ = 1 + 2 v₁, and 4 v₁ = 3 v₀.
    np.testing.assert_allclose(jaxdp.solve(back).values, [2 / 3, 1 / 2], atol=1e-6)
