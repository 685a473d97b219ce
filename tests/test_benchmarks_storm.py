from pathlib import Path

import pytest

from benchmarks.race import Options
from benchmarks.storm import time_storm
from benchmarks.suites import model_checking as suite

pytest.importorskip("stormpy")

MODELS = Path(__file__).parent / "models"
FERRY = suite.Instance("ferry.prism", "N=3", "Rmin", "x=N", 18, "hours")


def test_the_suite_lists_what_the_folder_holds(monkeypatch):
    monkeypatch.delenv("JAXDP_QVBS", raising=False)
    assert suite.jobs(Options()) == {}
    monkeypatch.setenv("JAXDP_QVBS", str(MODELS))
    monkeypatch.setitem(suite.INSTANCES, "ferry", FERRY)
    assert list(suite.jobs(Options())) == ["ferry"]


def test_losses_and_unsolved_instances_are_listed():
    def row(name, seconds):
        peers = [{"peer": "Storm", "seconds": seconds, "correct": True}]
        return {"name": name, "states": 5, "seconds": 1.0, "peers": peers}

    stalled = {"name": "c", "states": 5, "unsolved": "stalled", "storm": row("c", 3.0)["peers"]}
    text = suite.tables([row("a", 8.0), row("b", 0.5), stalled])["model-checking"]
    assert "| b | 5 | 1.0 s | Storm | 500 ms | 0.50× |" in text
    assert "| c | 5 | unsolved: stalled | Storm | 3.0 s | – |" in text
    assert "2 of 3 instances" in text and "mean of the ratios is 2.0×" in text


@pytest.mark.slow
def test_both_sides_find_the_known_value(tmp_path):
    row = suite.measure(FERRY, MODELS / FERRY.file, Options(quick=True))
    assert row["correct"]
    suite.build(FERRY, MODELS / FERRY.file, path := tmp_path / "ferry.umb")
    found = time_storm(path, FERRY.query('"goal"', '"avoid"'), "TOPOLOGICAL", 1e-6, 30, 0)
    assert found["value"] == pytest.approx(18, rel=1e-6)
