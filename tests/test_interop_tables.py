import io

import jax
import numpy as np
import pandas as pd
import pytest

import jaxdp

CLEAN = """state,action,next_state,probability,reward
good,wait,good,0.5,5
good,wait,bad,0.5,5
good,sell,bad,1,10
bad,wait,bad,1,-1
"""
NUMBERED = "state,action,next_state,probability,reward\n2,go,1,1,3\n1,go,end,1,4\n"


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def assert_same(mdp, expected):
    assert repr((mdp.labels.states, mdp.labels.actions)) == repr(
        (expected.labels.states, expected.labels.actions)
    )
    for name, field in mdp.arguments().items():
        np.testing.assert_array_equal(field, expected.arguments()[name], strict=True)


def test_labels_come_back_on_the_solution():
    frame = jaxdp.value_iteration(jaxdp.from_table(read(CLEAN), 0.95)).to_pandas()
    assert frame.index.tolist() == ["good", "bad"]
    np.testing.assert_allclose(frame["value"], [-60 / 7, -20], atol=1e-6)
    assert frame["action"].tolist() == ["wait", "wait"]


def test_labels_are_no_part_of_the_compiled_program():
    other = jaxdp.from_table(read(CLEAN.replace("good", "fine")), 0.95)
    assert jax.tree.structure(other) == jax.tree.structure(jaxdp.from_table(read(CLEAN), 0.95))


@pytest.mark.parametrize(
    "frame",
    [
        read(CLEAN.replace(",", " , ")),
        read("\ufeff" + CLEAN.replace("state,action,next_state", "STATE,Action,Next State")),
        read(CLEAN + ",,,,\n , , , , \n"),
        read(CLEAN.replace("-1", "\N{MINUS SIGN}1")),
        read(CLEAN.replace("\n", ",note\n")),
        read(CLEAN, dtype=str),
        read(CLEAN, dtype="category"),
        read(CLEAN + ",,,,\n", dtype_backend="numpy_nullable"),
        read(CLEAN, index_col=[0, 1]),
        read(CLEAN).iloc[:, ::-1],
    ],
)
def test_untidy_tables_give_the_clean_model(frame):
    before = frame.copy()
    assert_same(jaxdp.from_table(frame, 0.95), jaxdp.from_table(read(CLEAN), 0.95))
    pd.testing.assert_frame_equal(frame, before)


def test_other_headers():
    frame = read(CLEAN).rename(columns={"state": "from", "next_state": "to", "probability": 3})
    mdp = jaxdp.from_table(frame, 0.95, state="from", next_state="to", probability=3)
    assert_same(mdp, jaxdp.from_table(read(CLEAN), 0.95))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("reward", "cost"), "no column 'reward'.*reward="),
        (CLEAN.replace(",", ";"), "sep=';'"),
        ("My model,,,,\n" + CLEAN, "skiprows"),
        (CLEAN.replace("\n", ",reward\n"), "'reward' and 'reward.1'"),
        (CLEAN.replace("1,10", "1,"), "'reward' is blank in row 2"),
        (CLEAN.replace("sell", " "), "'action' is blank in row 2"),
        (CLEAN.replace("sell", "None"), "keep_default_na"),
        (CLEAN.replace("10", "ten"), "'reward' has 'ten' in row 2, which is not a number"),
        (CLEAN.replace("0.5", '"0,5"'), "'0,5' in row 0.*decimal="),
        (CLEAN.replace("10", "inf"), "'reward' has inf in row 2"),
        (CLEAN.replace("bad,1,10", "bad,-1,10"), "'probability' has -1.0 in row 2"),
        (CLEAN.replace("bad,0.5", "bad,0.4"), "state 'good', action 'wait' .* sum to 0.9,"),
        (CLEAN.replace("sell,bad", "sell,Bad"), "'Bad' in row 2, a state with no rows"),
        (CLEAN.replace("-1", "-inf"), "state 'bad' .* every action"),
        (CLEAN.replace("good,sell", "Good,sell"), "'Good' in row 2, but the table also has 'good'"),
        (CLEAN.splitlines()[0], "no rows"),
        (NUMBERED.replace("1,go", "01,go").replace("go,1", "go,01"), "'01' in row 0.*dtype=str"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_table(read(text), 0.95)


def test_numbers_beside_text_are_one_set_of_states():
    for text in (NUMBERED, NUMBERED + ",,,,\n"):
        mdp = jaxdp.from_table(read(text), 1.0, terminal="end")
        assert repr(mdp.labels.states) == "(2, 1, 'end')"
        assert mdp.terminal.tolist() == [False, False, True]
    with pytest.raises(ValueError, match="terminal lists 'End'"):
        jaxdp.from_table(read(NUMBERED), 1.0, terminal=["End"])


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ([1, 0], (0, 1)),
        (["7", "007"], ("7", "007")),
        ([7, "7"], (7, "7")),
        ([(0, 1), (1, 0)], ((0, 1), (1, 0))),
    ],
)
def test_labels_keep_their_types(names, order):
    frame = pd.DataFrame({"state": names, "action": "go", "next_state": names[::-1]})
    mdp = jaxdp.from_table(frame.assign(probability=1, reward=1), 0.5)
    assert repr(mdp.labels.states) == repr(order)


def test_a_column_of_endings_is_honoured():
    frame = read(CLEAN).assign(Done=["no", "no", "TRUE", "false"])
    transitions = jaxdp.from_table(frame, 0.95).to_dense().transitions
    assert transitions[0].tolist() == [[0.5, 0.5], [0, 0]]
    with pytest.raises(ValueError, match="'Done' has 2 in row 0"):
        jaxdp.from_table(frame.assign(Done=2), 0.95)


def test_precision_follows_the_table():
    frame = read(CLEAN, dtype={"probability": "float32", "reward": "float32"})
    assert jaxdp.from_table(frame, 0.95).dtype == np.float32


def test_one_long_row_pads_no_other():
    size = 20_000
    states = np.arange(size)
    chain = pd.DataFrame({"state": states[1:], "next_state": states[:-1], "probability": 1.0})
    hub = pd.DataFrame({"state": 0, "next_state": states, "probability": 1 / size})
    frame = pd.concat([chain, hub]).assign(action="go", reward=lambda rows: rows.next_state)
    mdp = jaxdp.from_table(frame, 0.5)
    assert mdp.sweep_entries < 3 * size
    assert mdp.rewards[0, 0] == pytest.approx((size - 1) / 2)


LOG = """State,Action,Reward,Next state,Done
20,go,1,10,False
20,go,3,10,False
20,go,2,,True
10,rest,-1,10,False
"""


def test_logged_experience_gives_a_labelled_model():
    experience = jaxdp.interop.experience_from_table(read(LOG))
    assert (
        repr((experience.labels.states, experience.labels.actions)) == "((10, 20), ('go', 'rest'))"
    )
    assert experience.visits.tolist() == [[0, 1], [3, 0]]
    frame = jaxdp.value_iteration(
        experience.to_mdp(0.5, feasible=experience.visits > 0)
    ).to_pandas()
    np.testing.assert_allclose(frame["value"].loc[[10, 20]], [-2, 4 / 3], atol=1e-6)
    assert frame["action"].tolist() == ["rest", "go"]


def test_logs_with_shared_labels_can_be_pooled():
    whole = jaxdp.interop.experience_from_table(read(LOG))
    part = jaxdp.interop.experience_from_table(read(LOG).tail(1), labels=whole.labels)
    assert (whole + part).visits.tolist() == [[0, 2], [3, 0]]
    with pytest.raises(ValueError, match="'Action' has 'run' in row 3, which is not among"):
        jaxdp.interop.experience_from_table(read(LOG.replace("rest", "run")), labels=whole.labels)
    with pytest.raises(ValueError, match="'Next state' is blank in row 2"):
        jaxdp.interop.experience_from_table(read(LOG.replace("True", "False")))


def test_labels_that_differ_only_in_case_must_be_meant():
    log = read(LOG.replace("rest", "GO"))
    with pytest.raises(ValueError, match="'GO' in row 3, but the table also has 'go'"):
        jaxdp.interop.experience_from_table(log)
    labels = jaxdp.interop.Labels([20, 10], ["GO", "go"])
    assert jaxdp.interop.experience_from_table(log, labels=labels).visits.tolist() == [
        [0, 3],
        [1, 0],
    ]
    assert jaxdp.from_table(read(CLEAN.replace("bad", "Good")), 0.9).num_states == 2


def test_given_labels_set_the_order():
    labels = jaxdp.interop.Labels(["bad", "good"], ["sell", "wait"])
    assert jaxdp.from_table(read(CLEAN), 0.9, labels=labels).rewards.tolist() == [[0, -1], [10, 5]]
