import collections
import datetime
import unicodedata

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxdp.models.labels import (
    Labels,
    label_index,
    policy_positions,
    start_positions,
    values_positions,
)

WORDS = Labels(["new", "usé", "scrap"], ["run", "repair"])
FROM_ONE = Labels([1, 2, 3], [1, 2])
CELLS = Labels([(0, 0), (0, 1), (1, 0)], [(0, 1), (1, 0)])
TERMINAL = np.array([False, False, True])


def test_a_policy_goes_by_label():
    for labels, policy in [
        (FROM_ONE, pd.Series([1, 1, 2], index=[3, 2, 1])),
        (FROM_ONE, pd.Series([2, 1, np.nan], index=[1, 2, 3])),
        (WORDS, {unicodedata.normalize("NFD", "usé"): "run", "new": "repair"}),
        (WORDS, pd.Series(["repair", "run", None], WORDS.states, dtype="category")),
        (CELLS, pd.Series([(1, 0), (0, 1), (0, 1)], label_index(CELLS.states, "state"))),
        (None, {1: 0, 0: 1}),
    ]:
        chosen = policy_positions(labels, 3, 2, policy, TERMINAL)
        assert chosen.tolist() == [1, 0, 0] and chosen.dtype.kind == "i"


def test_a_dictionary_may_hold_probabilities():
    policy = {"usé": {"repair": 0.75, "run": 0.25}, "new": "repair", "scrap": {}}
    table = policy_positions(WORDS, 3, 2, policy, TERMINAL)
    assert table.tolist() == [[0, 1], [0.25, 0.75], [1, 0]]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"new": "run"}, "no entry for the state 'usé'"),
        ({"new": "run", "usé": "run"}, "no entry for the state 'scrap'"),
        ({"New": "run"}, "the state 'New', but the states are 'new', 'usé'"),
        (dict.fromkeys(WORDS.states, 0), "state 'new' the action 0, but the actions are 'run'"),
        ({x: {"run": "all"} for x in WORDS.states}, "'all' for the state 'new', not a number"),
        (pd.Series([0, 1, 0]), "to_numpy"),
        (pd.Series("run", ["new", "new"]), "more than one entry for the state 'new'"),
    ],
)
def test_a_faulty_policy_is_refused_by_name(policy, message):
    with pytest.raises(ValueError, match=message):
        policy_positions(WORDS, 3, 2, policy, np.stack([TERMINAL, ~TERMINAL]))


@pytest.mark.parametrize("given", [np.array([1, 1, 0]), jnp.array(1), [1, 1, 0], (1, 1, 0), None])
def test_arrays_stay_positions(given):
    assert policy_positions(FROM_ONE, 3, 2, given, None) is given
    assert values_positions(FROM_ONE, 3, given) is given
    assert start_positions(FROM_ONE, 3, given) is given


def test_values_go_by_label():
    values = values_positions(FROM_ONE, 3, pd.Series([30, 10, 20], [3, 1, 2], np.float32))
    np.testing.assert_array_equal(values, np.float32([10, 20, 30]), strict=True)
    assert values_positions(WORDS, 3, {"usé": 2, "new": 1.5}, TERMINAL).tolist() == [1.5, 2, 0]
    with pytest.raises(ValueError, match="no entry for the state 'scrap'"):
        values_positions(WORDS, 3, {"usé": 2, "new": 1.5})


def test_a_start_goes_by_label():
    assert start_positions(WORDS, 3, "scrap") == start_positions(CELLS, 3, (1, 0)) == 2
    assert start_positions(CELLS, 3, [(1, 0), (0, 0)]).tolist() == [2, 0]
    assert start_positions(WORDS, 3, ["scrap", "new"]).tolist() == [2, 0]
    assert start_positions(WORDS, 3, pd.Series({"scrap": 0.75, "new": 0.25}))[2] == 0.75
    days = [datetime.date(2020, 1, day) for day in (1, 2)]
    assert start_positions(Labels(days, "a"), 2, days[1]) == 1
    for labels, start in (WORDS, "old"), (CELLS, (1, 1)), (None, "new"):
        with pytest.raises(ValueError, match="start names the state"):
            start_positions(labels, 3, start)


def test_a_bare_number_is_refused_only_if_it_could_be_two_states():
    with pytest.raises(ValueError, match=r"labelled 2; pass \{1: 1.0\} .* np.array\(1\)"):
        start_positions(FROM_ONE, 3, 1)
    np.testing.assert_array_equal(start_positions(FROM_ONE, 3, {1: 1}), [1.0, 0, 0], strict=True)
    assert start_positions(FROM_ONE, 3, np.array(1)) == 1
    assert start_positions(FROM_ONE, 3, np.int64(3)) == 2
    assert start_positions(FROM_ONE, 3, 0) == 0
    assert start_positions(WORDS, 3, 1) == start_positions(Labels(range(3), "a"), 3, 1) == 1


def test_tuples_give_a_multiindex():
    column = pd.Series([5, 6, 7], label_index(CELLS.states, "state"))
    assert column.loc[(1, 0)] == 7 and column.index.names == ["state_0", "state_1"]
    cell = collections.namedtuple("cell", "row column")
    assert label_index([cell(0, 1)], "state").names == ["row", "column"]
    for flat in ([(0, 1), "end"], [(0, 1), (0,)], [(0, None), (0, 1)], ["a", "b"], range(2)):
        index = label_index(flat, "state")
        assert (index.tolist(), index.name) == (list(flat), "state")
