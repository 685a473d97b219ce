import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxdp
from jaxdp import plot
from jaxdp.sweeps import SweepResult


@pytest.fixture
def ax():
    return Figure().subplots()


def solution(values, policy, **more):
    return jaxdp.Solution(np.array(values, float), np.array(policy), 0.0, 1, True, 0, **more)


def arrows(ax):
    (field,) = ax.collections
    return np.column_stack([field.X, field.Y, field.U, field.V]).round(6).tolist()


def test_each_cell_shows_its_value_and_move(ax):
    assert plot.grid_values(solution(range(6), [2, 1, 0, 3, 0, 0]), ["..G", ".#."], ax=ax) is ax
    assert ax.images[0].get_array().tolist() == [[0, 1, 2], [3, None, 5]]
    assert arrows(ax) == [[0, 0, 0.6, 0], [1, 0, 0, 0.6], [0, 1, 0, -0.6], [2, 1, -0.6, 0]]
    assert ax.yaxis_inverted()
    assert [(text.get_text(), text.get_position()) for text in ax.texts] == [("G", (2, 0))]
    ax.figure.draw_without_rendering()


def test_a_padded_member_with_a_stochastic_policy(ax):
    batch = solution([[1, 2, 3], [4, 0, 0]], np.tile([0.8, 0.2], (2, 3, 1)))
    plot.grid_values(batch, (1, 1), member=1, directions=[(0, 1), (-1, 0)], ax=ax)
    assert arrows(ax) == [[0, 0, 0.4, 0], [0, 0, 0, -0.1]]
    with pytest.raises(ValueError, match="more states"):
        plot.grid_values(batch, (1, 1), member=0, ax=ax)
    with pytest.raises(ValueError, match="pass member="):
        plot.grid_values(batch, (1, 3), ax=ax)


def test_what_does_not_fit_a_grid(ax):
    with pytest.raises(ValueError, match="does not fit"):
        plot.grid_values(solution([0, 0], [0, 0]), (2, 2), ax=ax)
    with pytest.raises(ValueError, match="6 actions"):
        plot.grid_values(solution([0, 0], [0, 5]), (1, 2), ax=ax)


def test_convergence_has_a_curve_for_each_member(ax):
    traced = solution([[0], [0]], [[0], [0]], residuals=np.array([[1, 0.5, 0], [2, 1, 0.5]]))
    assert plot.convergence(traced, ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[1, 1], [2, 0.5], [3, np.nan]])
    assert (len(ax.lines), ax.get_yscale()) == (2, "log")
    with pytest.raises(ValueError, match="history=k"):
        plot.convergence(solution([0], [0]), ax=ax)


@pytest.fixture
def result():
    axes = {"seed": np.arange(2), "size": np.array([30, 10, 20]), "kind": np.array(["b", "a"])}
    score = 2.0 * axes["seed"][:, None, None] + axes["size"][:, None] + [0, 100]
    status = np.zeros(score.shape, np.int8)
    status[1, 2, 1] = jaxdp.Status.STALLED
    outputs = {"score": score, "values": np.stack([score, -score], -1)}
    return SweepResult(axes, outputs, status, 0 * score, status)


def test_lines_average_the_other_parameters_and_skip_failures(result, ax):
    assert plot.sweep_lines(result, "score", "size", "kind", ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[10, 11], [20, 21], [30, 31]])
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [111, np.nan, 131])
    assert [text.get_text() for text in ax.get_legend().texts] == ["b", "a"]
    assert ax.get_ylabel() == "score, mean over seed"


def test_heat_map_cells_match_their_ticks(result, ax):
    assert plot.sweep_heat_map(result, "values", "size", "kind", state=1, ax=ax) is ax
    assert ax.images[0].get_array().tolist() == [[-11, -21, -31], [-111, None, -131]]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["10", "20", "30"]
    assert [text.get_text() for text in ax.get_yticklabels()] == ["b", "a"]
    with pytest.raises(ValueError, match="state="):
        plot.sweep_heat_map(result, "values", "size", "kind", ax=ax)
    with pytest.raises(ValueError, match="among"):
        plot.sweep_heat_map(result, "score", "size", "slip", ax=ax)
