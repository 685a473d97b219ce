"""What a notebook shows of models and results."""

from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jaxdp

MARKUP = "<img src=x onerror=alert(1)> & co"
FOREST = jaxdp.problems.forest()
LABELLED = FOREST.with_labels(jaxdp.Labels([MARKUP, "mature", ("old", 3)], ["<b>wait", "cut"]))


def rows(page):
    """The text of each row. Parsing fails on anything that was not escaped."""
    return [[cell.text for cell in row] for row in ElementTree.fromstring(page).iter("tr")]


def test_a_model_shows_its_sizes_and_labels_as_text():
    facts = dict(rows(LABELLED.replace(discount=[0.5, 0.99], minimize=True)._repr_html_()))
    assert facts["states"] == f"3: {MARKUP}, mature, ('old', 3)"
    assert (facts["batch"], facts["discount"]) == ("(2,)", "0.5 to 0.99")
    assert facts["objective"] == "least cost"


def test_a_solution_shows_values_and_actions_by_label():
    shown = rows(jaxdp.solve(LABELLED)._repr_html_())
    assert shown[0] == ["status", "CONVERGED"]
    state, value, action = shown[-3]
    assert (state, float(value), action) == (MARKUP, pytest.approx(26.244), "<b>wait")


@pytest.mark.parametrize(
    ("policy", "last"),
    [
        (np.ones((2, 4, 50), int), ["9", "9", "1"]),
        (np.broadcast_to([0.25, 0.75], (2, 4, 50, 2)), ["9", "9", "1", "0.75"]),
        (np.ones((2, 0, 50), int), ["9", "9"]),
    ],
)
def test_a_large_solution_shows_its_start_and_counts_its_failures(policy, last):
    values, status = np.arange(500.0).reshape(2, 5, 50), np.array([0, 6])
    page = jaxdp.Solution(values, policy, np.ones(2), status, status == 0, status)._repr_html_()
    assert ["status", "1 CONVERGED, 1 TIME_LIMIT"] in rows(page)
    assert ["shown", "member (0,), stage 0"] in rows(page)
    assert rows(page)[-1] == last and "10 of 50 rows" in page


def test_a_sweep_shows_its_axes_as_text():
    result = jaxdp.sweep(lambda fire: FOREST, fire={MARKUP: 0.1})
    assert dict(rows(result._repr_html_()))["axis fire"] == f"1: {MARKUP}"


def test_traced_objects_are_left_to_their_repr():
    pages = []
    jax.eval_shape(
        lambda *xs: pages.extend(x._repr_html_() for x in xs), FOREST, jaxdp.solve(FOREST)
    )
    assert pages == [None, None]


def test_only_a_batch_can_be_iterated_over():
    single = jaxdp.solve(FOREST)
    batch = jax.tree.map(lambda field: np.stack([field, field]), single)
    assert [member.values[0] for member in batch] == [single.values[0]] * 2
    assert [float(member.discount) for member in FOREST.replace(discount=[0.5, 1])] == [0.5, 1]
    for unbatched in single, FOREST:
        with pytest.raises(TypeError, match="no batch axes"):
            list(unbatched)
