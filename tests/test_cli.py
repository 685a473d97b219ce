import csv
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import jaxdp
from jaxdp.cli import main

ROOT = Path(__file__).parents[1]
FERRY = f"{shlex.quote(str(ROOT / 'tests/models/ferry.prism'))} --constants N=3"
needs_storm = pytest.mark.skipif(not importlib.util.find_spec("stormpy"), reason="needs stormpy")

# Keeping is worth 5 / (1 - γ/2), and selling 6.
SHOP = """state,action,next_state,probability,reward
café,keep,café,0.5,5
café,keep,shut,0.5,5
café,sell,shut,1,6
shut,keep,shut,1,0
"""
TRIP = """state,action,next_state,probability,cost
home,walk,home,0.75,2
home,walk,work,0.25,2
home,race,work,0.9,1
home,race,ditch,0.1,1
home,fly,work,1,inf
"""


@pytest.fixture
def solve(tmp_path, monkeypatch, capfd):
    """Run the command in a folder whose model.csv holds ``content``."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, content=SHOP, status=0):
        Path("model.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            found = main(["solve", *shlex.split(arguments)])
        except SystemExit as stop:
            found = stop.code
        out, err = capfd.readouterr()
        assert found == status, err
        if status:
            assert out == "" and err.startswith("jaxdp: error: ") and err.count("\n") == 1
            return err
        assert re.search(r"time: [\d.]+ s to read, [\d.]+ s to solve", out)
        printed = re.findall(r": (\S+), error at most (\S+)", out)
        assert all(float(bound) < 1e-4 for _, bound in printed)
        return pytest.approx([float(value) for value, _ in printed], abs=1e-5)

    return run


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_several_discounts_make_a_batch(solve):
    assert solve("model.csv --discount 0.2,0.5 --discount 0.8 -o out.csv") == [6, 20 / 3, 25 / 3]
    found = [row for row in rows("out.csv") if row["state"] == "café"]
    assert [(row["discount"], row["action"]) for row in found] == [
        ("0.2", "sell"),
        ("0.5", "keep"),
        ("0.8", "keep"),
    ]
    assert abs(float(found[1]["value"]) - 20 / 3) <= float(found[1]["error_bound"])


def test_a_saved_model_and_a_saved_solution(solve):
    jaxdp.save("forest.npz", jaxdp.problems.forest())
    assert solve("forest.npz --start 2 -o out.npz") == [33.484]
    assert jaxdp.load("out.npz").policy.tolist() == [0, 0, 0]
    assert solve("forest.npz --rewards 1 --discount 0.5") == [2]
    jaxdp.save("rates.npz", jaxdp.from_rates([[[0.0]]], [[1.0]], 0.5))
    assert "a model of rates" in solve("rates.npz --rewards 1", status=2)
    assert "holds a Solution" in solve("out.npz", status=2)


def test_goals(solve):
    trip = "model.csv --goal work --terminal ditch"
    assert solve(trip, TRIP) == [1]
    assert solve(f"{trip} --minimize", TRIP) == [0.9]
    assert solve(f"{trip} --total -o out.csv", TRIP) == [8]
    found = [(row["state"], row["action"]) for row in rows("out.csv")]
    assert found == [("home", "walk"), ("work", ""), ("ditch", "")]
    assert solve("model.csv --goal ditch --avoid work --rtol 1e-7", TRIP) == [0.1]


@needs_storm
def test_a_prism_file(solve):
    assert solve(f"{FERRY} --goal across --minimize --start 'x=1 & !sunk'") == [0.7]
    assert solve(f"{FERRY} --goal across --avoid x=2") == [0.7]
    assert solve(f"{FERRY} --goal x=N --total --rewards hours --minimize --names -o o.csv") == [18]
    assert (rows("o.csv")[0]["state"], rows("o.csv")[0]["action"]) == ("sunk=false & x=0", "row")
    assert "choose with --rewards" in solve(f"{FERRY} --discount 0.9", status=2)
    assert "--constants 'N=...'" in solve(f"{FERRY.split(' --')[0]} --goal across", status=2)
    assert "neither a label" in solve(f"{FERRY} --goal acros", status=2)


def test_labels_stay_text(solve):
    names = ["007", "7", "NA", "None", "1e5", "-1", "=1+1", "@home", "-x", "+y", 'a,"b"']
    with open("odd.csv", "w", encoding="utf-8", newline="") as file:
        lines = [[name, "=go", name, 1, 1] for name in names]
        csv.writer(file).writerows([SHOP.split()[0].split(","), *lines])
    assert solve("odd.csv --discount 0.5 --start 007 -o out.csv") == [2]
    expected = [*names[:6], "'=1+1", "'@home", "'-x", "'+y", names[-1]]
    assert [(row["state"], row["action"]) for row in rows("out.csv")] == [
        (name, "'=go") for name in expected
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + SHOP.replace("\n", "\r\n"),
        SHOP.replace("\n", "\r"),
        "sep=;\n" + SHOP.replace(",", ";"),
        SHOP.replace(",", "\t"),
        "A shop, by state,,\n\n" + SHOP.replace("\n", ",,\n") + ",,,,\n",
        SHOP.replace("0.5", "50%").replace(",", ", "),
    ],
)
def test_a_spreadsheets_file_gives_the_same_result(solve, content):
    assert solve("model.csv --discount 0.5", content) == [20 / 3]


@pytest.mark.parametrize(
    ("content", "advice", "followed"),
    [
        (SHOP.encode("cp1252"), "--encoding cp1252", None),
        (SHOP.encode("utf-16"), "--encoding utf-16", None),
        (SHOP.replace(",", ";").replace(".", ","), "--decimal comma", None),
        (SHOP.replace("0.5", "3"), "--normalize", None),
        (SHOP.replace("reward", "profit"), "--column reward='profit'", None),
        (SHOP.replace("next_state", "to"), "--column next_state=...", "--column next_state=to"),
        (SHOP.replace("shut,keep,shut,1,0\n", ""), "--terminal", "--terminal shut"),
    ],
)
def test_advice_works(solve, content, advice, followed):
    assert advice in solve("model.csv --discount 0.5", content, status=2)
    assert solve(f"model.csv --discount 0.5 {followed or advice}", content) == [20 / 3]


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("absent.csv --discount 0.5", SHOP, "absent.csv: No such file"),
        ("model.csv", SHOP, "pass --discount"),
        ("model.csv --discount 2", SHOP, "numbers in [0, 1]"),
        ("model.csv --discount 0.5 --tol 0", SHOP, "a positive number"),
        ("model.csv --discount 0.5 --goal shut", SHOP, "never discounted"),
        ("model.csv --discount 0.5 --constants N=1", SHOP, "is for a Storm file"),
        ("model.csv --discount 0.5 --start cafe", SHOP, "the states are 'café', 'shut'"),
        ("model.csv --goal Shut", SHOP, "it has 'shut'"),
        ("model.csv --discount 0.5 -o out.xlsx", SHOP, ".csv or .npz"),
        ("model.csv --discount 0.5 -o absent/out.csv", SHOP, "no directory"),
        ("model.csv --discount 0.5", "", "is empty"),
        ("model.csv --discount 0.5", SHOP.replace("0.5,5", "0,5,5"), "row 2 has more cells"),
        ("model.csv --discount 0.5", SHOP.replace(",6", ',"6'), "row 4 has a stray quotation"),
        ("model.csv --discount 0.5", "\n" + SHOP.replace(",6", ",six"), "'six' in row 5"),
    ],
)
def test_bad_input_gets_one_line(solve, arguments, content, message):
    assert message in solve(arguments, content, status=2)


def test_an_unclear_point_is_not_guessed(solve):
    content = "state;action;next_state;probability;reward\na;go;a;1;1.250\n"
    assert "'1.250', in row 2" in solve("model.csv --discount 0", content, status=2)
    assert solve("model.csv --discount 0 --decimal point", content) == [1.25]
    assert solve("model.csv --discount 0 --decimal comma", content) == [1250]
    content = content.replace("1.250", "1,250.5")
    assert "--decimal point" in solve("model.csv --discount 0", content, status=2)
    assert solve("model.csv --discount 0 --decimal point", content) == [1250.5]


def test_a_failed_solve_writes_nothing(solve):
    assert "larger --tol" in solve("model.csv --discount 0.5 --tol 1e-300 -o out.csv", status=1)
    assert not Path("out.csv").exists()


def test_the_input_is_never_overwritten(solve):
    Path("link.csv").symlink_to("model.csv")
    for output in "./model.csv", "link.csv":
        assert "is the input" in solve(f"model.csv --discount 0.5 -o {output}", status=2)
    assert Path("model.csv").read_text(encoding="utf-8") == SHOP


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "jaxdp", "solve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "--discount" in done.stdout
    assert not re.search(r"\| +(jax|numpy|pandas|stormpy)$", done.stderr, re.MULTILINE)
