import pickle
from pathlib import Path

import numpy as np
import pytest

import jaxdp
from jaxdp.interop import to_umb

stormpy = pytest.importorskip("stormpy")

FERRY = Path(__file__).parent / "models" / "ferry.prism"


def program():
    return stormpy.instantiate_constants(stormpy.parse_prism_program(FERRY), "N=3")[0]


def check(path, query):
    """Storm's own answer in every state, and its initial states."""
    model = stormpy.build_model_from_umb(path)
    result = stormpy.model_checking(model, stormpy.parse_property(query))
    return [result.get_value(s) for s in range(model.nr_states)], list(model.initial_states)


@pytest.mark.parametrize("form", ["model", "exact", "prism", "jani", "drn", "umb"])
def test_every_form_has_storms_entries(form, tmp_path):
    built, options = stormpy.build_model(program()), {}
    source = tmp_path / f"ferry.{form}"
    if form == "model":
        source = built
    elif form == "exact":
        source = stormpy.build_model[stormpy.Rational](program())
    elif form == "prism":
        source, options = str(FERRY), {"constants": {"N": np.int64(3)}}
    elif form == "jani":
        stormpy.io.export_jani_to_file(source, program().to_jani([])[0])
    else:
        getattr(stormpy.io, f"export_to_{form}")(built, source)
    mdp = jaxdp.from_storm(source, 0.9, rewards="hours", formulas=["across"], **options)

    dense, hours = mdp.to_dense(), built.reward_models["hours"]
    rows, rewards = np.zeros((built.nr_states, 2, built.nr_states)), np.zeros((built.nr_states, 2))
    for state in range(built.nr_states):
        for action in range(built.get_nr_available_actions(state)):
            choice = built.get_choice_index(state, action)
            rewards[state, action] = hours.state_rewards[state] + hours.state_action_rewards[choice]
            for entry in built.transition_matrix.get_row(choice):
                rows[state, action, entry.column] = entry.value
    np.testing.assert_allclose(dense.transitions, rows, atol=1e-15)
    np.testing.assert_array_equal(dense.rewards, rewards)
    np.testing.assert_array_equal(dense.feasible, rows.any(-1))
    for name in "across", "init":
        assert np.flatnonzero(mdp.labels.masks[name]).tolist() == [*built.labeling.get_states(name)]


def test_explicit_files_with_their_rewards(tmp_path):
    (tmp_path / "coin.tra").write_text("dtmc\n0 0 0.75\n0 1 0.25\n1 1 1\n")
    with pytest.raises(FileNotFoundError, match=r"coin\.lab"):
        jaxdp.from_storm(tmp_path / "coin.tra")
    (tmp_path / "coin.lab").write_text("#DECLARATION\ninit heads\n#END\n0 init\n1 heads\n")
    (tmp_path / "coin.state.rew").write_text("0 1\n")
    (tmp_path / "coin.trans.rew").write_text("0 1 8\n")
    mdp = jaxdp.from_storm(tmp_path / "coin.tra", formulas='!"heads"')
    assert np.asarray(mdp.rewards).tolist() == [[1 + 0.25 * 8], [0]]
    assert mdp.labels.masks['!"heads"'].tolist() == [True, False]


def test_names_and_formulas():
    mdp = jaxdp.from_storm(FERRY, constants="N=3", rewards="fees", formulas=["x=N-2"], names=True)
    states, actions = mdp.labels.states, mdp.labels.actions
    assert len(states) == 7, "the search goes on beyond a formula's states"
    assert mdp.labels.masks["x=N-2"].tolist() == [state.x == 1 for state in states]
    assert set(actions) == {"row", "sail", "#1"}
    dense, at = mdp.to_dense(), (states.index((False, 2)), actions.index("sail"))
    assert dense.rewards[at] == 5
    assert np.asarray(dense.transitions)[at][states.index((True, 2))] == 0.3


def test_choices_that_share_a_name_stay_apart(tmp_path):
    (path := tmp_path / "twice.nm").write_text(
        "mdp module m x : [0..2]; [go] x=0 -> (x'=1); [go] x=0 -> (x'=2); endmodule"
    )
    mdp = jaxdp.from_storm(path, names=True)
    assert sorted(mdp.labels.actions) == ["#1", "go", "go#2"]
    assert np.asarray(mdp.to_dense().transitions)[0].sum(0).tolist() == [0, 1, 1]


def test_a_jani_property_names_its_goal(tmp_path):
    source = program()
    jani, stated = source.to_jani(stormpy.parse_properties('"far": Pmax=? [F x>1]', source))
    stormpy.io.export_jani_to_file(tmp_path / "ferry.jani", jani, stated)
    mdp = jaxdp.from_storm(tmp_path / "ferry.jani", rewards=1, formulas=["far"], names=True)
    assert mdp.labels.masks["far"].tolist() == [state.x > 1 for state in mdp.labels.states]


def test_masks_travel_with_the_model(tmp_path):
    mdp = jaxdp.from_storm(FERRY, constants="N=3", rewards=1)
    jaxdp.save(tmp_path / "ferry.npz", mdp)
    to_umb(mdp, tmp_path / "ferry.umb")
    copies = jaxdp.load(tmp_path / "ferry.npz"), jaxdp.from_storm(tmp_path / "ferry.umb")
    for copy in *copies, pickle.loads(pickle.dumps(mdp)), mdp.replace(discount=0.5):
        np.testing.assert_equal(dict(copy.labels.masks), dict(mdp.labels.masks))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": None}, r"constants='N=\.\.\.'"),
        ({"constants": "M=3"}, "Storm cannot read .*M"),
        ({"rewards": None}, "reward models 'fees' and 'hours'; choose"),
        ({"rewards": "days"}, "not 'days'"),
        ({"formulas": ["acros"]}, r"neither a label of the model \(across, deadlock, init\)"),
        ({"formulas": ['"acros"']}, "acros"),
        ({"formulas": ["Pmax=? [F x=1]"]}, "must describe a set of states"),
    ],
)
def test_faulty_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_storm(FERRY, **{"constants": "N=3", "rewards": 0} | options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ctmc module m x : [0..1]; <> x=0 -> 3 : (x'=1); endmodule", "type is CTMC"),
        ("mdp module m x : [0..2]; [] true -> (x'=x+1); endmodule", "out of its range"),
        ("mdp module m x : [0..1]; [] true -> 0.4 : (x'=1); endmodule", "sums to 0.4"),
        ("mdp module", "Storm cannot read"),
    ],
)
def test_faulty_programs_are_refused(text, message, tmp_path):
    (tmp_path / "bad.prism").write_text(text)
    with pytest.raises(ValueError, match=message):
        jaxdp.from_storm(tmp_path / "bad.prism")


def test_a_jani_variable_cannot_leave_its_range(tmp_path):
    (path := tmp_path / "up.nm").write_text(
        "mdp module m x : [0..3]; [] true -> (x'=x+1); endmodule"
    )
    jani = stormpy.parse_prism_program(path).to_jani([])[0]
    stormpy.io.export_jani_to_file(tmp_path / "up.jani", jani)
    with pytest.raises(ValueError, match="out of its range"):
        jaxdp.from_storm(tmp_path / "up.jani")


def test_probabilities_may_miss_one_by_rounding(tmp_path):
    updates = " + ".join(f"1/13 : (x'={x})" for x in range(13))
    (path := tmp_path / "die.pm").write_text(
        f"dtmc module m x : [0..12]; [] true -> {updates}; endmodule"
    )
    np.testing.assert_allclose(jaxdp.from_storm(path).to_dense().transitions, 1 / 13)


@pytest.mark.parametrize("minimize", [False, True])
def test_storm_checks_an_exported_model(minimize, tmp_path):
    random = np.random.default_rng(0)
    successors, chances = random.integers(70, size=(70, 3, 4)), random.dirichlet([1] * 4, (70, 3))
    chances[:, :2] *= 0.8
    successors[:, 2, 0] = 5
    rewards = random.random((70, 3, 4))
    rewards[7, 1] = np.inf if minimize else -np.inf
    feasible = (random.random((70, 3)) < 0.7) | [True, False, False]
    options = {"terminal": np.arange(70) == 5, "feasible": feasible, "minimize": minimize}
    mdp = jaxdp.SparseMDP(
        successors, chances, rewards, 1.0, episodic=True, reward_per="transition", **options
    )
    to_umb(mdp, path := tmp_path / "random.umb", start=66, masks={"a/b": np.arange(70) == 9})
    values, initial = check(path, f'R{"min" if minimize else "max"}=? [F "terminal"]')
    np.testing.assert_allclose(values, [*jaxdp.solve(mdp).values, 0], rtol=1e-4)
    assert initial == [66]
    assert np.flatnonzero(jaxdp.from_storm(path).labels.masks["a/b"]).tolist() == [9]


def test_storm_checks_a_discounted_model(tmp_path):
    forest = jaxdp.problems.forest()
    to_umb(forest, tmp_path / "forest.umb")
    values, _ = check(tmp_path / "forest.umb", "Rmax=? [Cdiscount=0.9]")
    np.testing.assert_allclose(values, [26.244, 29.484, 33.484], rtol=1e-4)
    with pytest.raises(ValueError, match="not a batch"):
        to_umb(forest.replace(discount=[0.5, 0.9]), tmp_path / "forest.umb")
    with pytest.raises(ValueError, match="3 booleans"):
        to_umb(forest, tmp_path / "forest.umb", masks={"old": [2]})
