import io
import unicodedata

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
        (CLEAN.replace("reward", "payoff"), "reward='payoff', and add minimize=True"),
        (CLEAN.replace("next_state", "to"), "no column 'next_state'.*next_state="),
        (CLEAN + "Total,,,3,19\n", "row 4 .* totals"),
        (CLEAN + "TOTAL,-,-,3,19\n", "row 4 .* totals"),
        (CLEAN + ",,,3,19\n", "row 4 .* totals"),
        (CLEAN.replace("reward\n", "reward\n,,,fraction,EUR\n"), "row 0 .* units"),
        (CLEAN.replace("reward\n", "reward\nname,name,name,,EUR\n"), "row 0 .* units"),
        (CLEAN.replace("wait,bad,0.5", "Wait,bad,0.5"), "'Wait' in row 1, but .* has 'wait'"),
        (CLEAN.replace("sell,bad", "sell,Bad"), "'Bad' in row 2, but the table also has 'bad'"),
        (CLEAN.replace("bad,1,10", "bad,0,10"), "'sell' .* sum to 0, .* leave the action out"),
        (CLEAN.replace(",", ";"), "sep=';'"),
        ("My model,,,,\n" + CLEAN, "skiprows"),
        (CLEAN.replace("\n", ",reward\n"), "'reward' and 'reward.1'"),
        (CLEAN.replace("1,10", "1,"), "'reward' is blank in row 2"),
        (CLEAN.replace("sell", " "), "'action' is blank in row 2"),
        (CLEAN.replace("sell", "None"), "keep_default_na"),
        (CLEAN.replace("10", "ten"), "'reward' has 'ten' in row 2, which is not a number"),
        (CLEAN.replace("0.5", '"0,5"'), "'0,5' in row 0.*decimal="),
        (CLEAN.replace("10", "inf"), r"'sell' \(row 2\) pays inf"),
        (CLEAN.replace("bad,1,10", "bad,-1,10"), r"\(row 2\) has the probability -1.0"),
        (CLEAN.replace("bad,0.5", "bad,0.4"), "state 'good', action 'wait' .* sum to 0.9,"),
        (CLEAN.replace("sell,bad", "sell,bda"), "'bda' in row 2, a state with no rows"),
        (CLEAN.replace("-1", "-inf"), "state 'bad', .* every action"),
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
    with pytest.raises(ValueError, match=r"terminal lists 'End'.* it has 'end'"):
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
    assert jaxdp.q_values(mdp, np.zeros(size))[0, 0] == pytest.approx((size - 1) / 2)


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


def thirds(probability):
    rows = [(s, "go", t, probability, 3.0 * t) for s in range(3) for t in range(3)]
    return pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward"])


def assert_uniform(mdp):
    dense = mdp.to_dense()
    np.testing.assert_allclose(dense.transitions, 1 / 3, rtol=1e-7)
    np.testing.assert_allclose(jaxdp.q_values(mdp, np.zeros(3)), 3, rtol=1e-7)


@pytest.mark.parametrize("probability", [0.333, 0.3333, 0.333333, np.float32(0.333)])
def test_rounded_rows_are_rescaled(probability):
    assert_uniform(jaxdp.from_table(thirds(probability), 0.9))


@pytest.mark.parametrize("probability", [0.33, 0.332, 0.334, 0.3331, 12])
def test_coarser_rows_need_normalize(probability):
    with pytest.raises(ValueError, match=r"state 0, action 'go' .* normalize=True"):
        jaxdp.from_table(thirds(probability), 0.9)
    assert_uniform(jaxdp.from_table(thirds(probability), 0.9, normalize=True))


def test_a_long_row_is_forgiven_no_more_than_a_models_is():
    table = pd.DataFrame({"state": 0, "action": 0, "next_state": 0, "probability": [0.001] * 700})
    with pytest.raises(ValueError, match=r"sum to 0\.7,"):
        jaxdp.from_table(table, 0.9)


def test_normalize_does_not_hide_a_slip_in_case():
    with pytest.raises(ValueError, match="'Wait' in row 1"):
        jaxdp.from_table(read(CLEAN.replace("wait,bad,0.5", "Wait,bad,0.5")), 0.9, normalize=True)


def test_a_negative_remainder_is_zero():
    table = thirds(0).assign(probability=[0.8, 0.2, 1 - 0.8 - 0.2] * 3)
    assert jaxdp.from_table(table, 0.9).to_dense().transitions[0, 0].tolist() == [0.8, 0.2, 0]


def test_a_table_without_rewards_pays_nothing():
    table = read(CLEAN).drop(columns="reward").assign(note="checked")
    assert not jaxdp.from_table(read(table.to_csv()), 0.9).rewards.any()
    for column in (table.assign(gain=1), table.assign(gain="$5")):
        with pytest.raises(ValueError, match=r"'gain' holds numbers.*assign\(reward=0\)"):
            jaxdp.from_table(column, 0.9)
        assert not jaxdp.from_table(column.assign(reward=0), 0.9).rewards.any()


COSTS = "state,action,next_state,probability,Cost\na,cheap,a,1,1\na,dear,a,1,5\na,no,a,1,inf\n"


def test_a_cost_column_is_minimised():
    named = read(COSTS.replace("Cost", "price"))
    for mdp in (
        jaxdp.from_table(read(COSTS), 0.9),
        jaxdp.from_table(named, 0.9, reward="price", minimize=True),
        jaxdp.interop.experience_from_table(read(COSTS).head(2)).to_mdp(0.9),
    ):
        best = jaxdp.value_iteration(mdp).to_pandas()
        assert mdp.minimize and best["action"].item() == "cheap"
        assert best["value"].item() == pytest.approx(10, abs=1e-5)


def test_which_column_is_a_cost():
    log, experience = read(COSTS).head(2), jaxdp.interop.experience_from_table
    assert experience(log).minimize
    assert not experience(log, minimize=False).minimize
    assert not experience(log, reward="cost").minimize
    assert not experience(log.assign(reward=1)).minimize
    with pytest.raises(ValueError, match="both rewards and costs"):
        experience(log.assign(reward=1), minimize=True)
    assert experience(log.assign(reward=1), reward="cost", minimize=True).minimize
    with pytest.raises(ValueError, match="costs must be finite, or inf"):
        jaxdp.from_table(read(COSTS.replace("inf", "-inf")), 0.9)


def endings(log, **options):
    return jaxdp.interop.experience_from_table(log, **options).endings.sum()


@pytest.mark.parametrize(
    "header", ["dones", "terminals", "is_terminal", "isDone", "Episode ended", "done_flag"]
)
def test_endings_in_their_usual_spellings(header):
    assert endings(read(LOG.replace("Done", header))) == 1


@pytest.mark.parametrize("header", ["game_over", "Finished", "not_done", "isLast", "end"])
def test_an_unread_column_that_looks_like_an_ending_is_refused(header):
    log = read(LOG.replace("Done", header).replace(",,", ",10,"))
    for flags in (log, log.astype({header: float})):
        with pytest.raises(ValueError, match=f"ended='{header}'"):
            endings(flags)
    assert endings(log, ended=header) == 1
    assert endings(log.assign(ended=~log[header])) == 3


def test_other_flags_end_nothing():
    log = read(LOG.replace(",,", ",10,"))
    others = {"weekend": True, "truncated": True, "last_action": 1, "end": 7, "mask": [[1]] * 4}
    assert endings(log.drop(columns="Done").assign(**others)) == 0
    assert endings(log.assign(is_terminal=False)) == 0
    assert endings(log.assign(termination="crash")) == 1
    with pytest.raises(ValueError, match="'terminals' and 'ended' could both"):
        endings(log.assign(terminals=False, ended=True))


def test_unicode_forms_are_one_label():
    composed, decomposed = "usé", unicodedata.normalize("NFD", "usé")
    text = CLEAN.replace("bad,wait", f"{decomposed},wait").replace("bad", composed)
    mdp = jaxdp.from_table(read(text), 0.9, terminal=composed)
    assert mdp.labels.states == ("good", decomposed) and mdp.terminal.tolist() == [False, True]
    labels = jaxdp.Labels([composed, "good"], ["wait", "sell"])
    assert jaxdp.from_table(read(text), 0.9, labels=labels).rewards[0, 0] == -1


def test_one_tuple_can_be_the_terminal_state():
    table = pd.DataFrame({"state": [(0, 0)], "action": "go", "next_state": [(0, 1)]})
    mdp = jaxdp.from_table(table.assign(probability=1), 0.9, terminal=(0, 1))
    assert mdp.terminal.tolist() == [False, True]


def test_a_log_is_checked_by_its_own_labels():
    with pytest.raises(ValueError, match=r"row 4 .* totals"):
        jaxdp.interop.experience_from_table(read(LOG + "Total,all,5,all,False\n"))
    counts = jaxdp.interop.experience_from_table(read(LOG.replace("-1,10", "-1,30")))
    feasible = counts.visits > 0
    with pytest.raises(ValueError, match=r"state 30 has no .* terminal=~feasible.any\(1\)"):
        counts.to_mdp(0.9, feasible=feasible)
    assert counts.to_mdp(0.9, feasible=feasible, terminal=~feasible.any(1)).num_states == 3


def test_an_episode_that_was_cut_short_did_not_end():
    log = read(
        "state,action,reward,next_state,done,TimeLimit.truncated\na,go,1,a,1,1\na,go,1,a,1,0"
    )
    for options, going_on in ({}, 0.5), ({"ended": "done"}, 0):
        mdp = jaxdp.interop.experience_from_table(log, **options).to_mdp(0.5)
        assert np.asarray(mdp.to_dense().transitions).sum() == going_on


@pytest.mark.parametrize("twin", ["1.0", 1, "1.", "\N{FULLWIDTH DIGIT ONE}"])
def test_a_log_with_one_number_in_two_spellings_is_refused(twin):
    log = pd.DataFrame({"state": ["1", "1"], "action": "go", "next_state": ["1", twin]})
    with pytest.raises(ValueError, match="the table also has '1'"):
        jaxdp.interop.experience_from_table(log)


def test_a_state_that_only_leads_to_a_terminal_one_is_not_terminal():
    table = read("state,action,next_state,probability,done\na,go,goal,100%,true")
    assert np.asarray(jaxdp.from_table(table, 1.0, terminal="goal").terminal).tolist() == [0, 1]
