"""Timing jaxdp and the peers on one case, checking every answer, and tabulating the outcome."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jaxdp
from benchmarks.cases import Case
from benchmarks.peers import Peers, Setting
from benchmarks.reference import ACCURACY, judge, reference
from benchmarks.report import duration, ratio, table
from benchmarks.timing import best_time, timed


@dataclass(frozen=True)
class Options:
    """What the command line tells a suite."""

    quick: bool = False
    all_settings: bool = False
    peers: Peers | None = None

    @property
    def seconds(self) -> float:
        """How long to keep repeating one measurement."""
        return 0.05 if self.quick else 1.0


def solve_case(case: Case, mdp: Any) -> Any:
    """Run the solver that the case's criterion calls for."""
    if case.criterion == "finite":
        return jaxdp.backward_induction(mdp, case.horizon)
    solver = jaxdp.relative_value_iteration if case.criterion == "average" else jaxdp.solve
    return solver(mdp, tol=case.tol)


def check(case: Case, solution: Any, truth: np.ndarray | None = None) -> tuple[np.ndarray, dict]:
    """The right answer to a case, and the verdict on jaxdp's solution and on its error bound."""
    answer = np.asarray(solution.values)
    truth = reference(case, start=answer) if truth is None else truth
    if case.criterion == "finite":
        answer = answer[..., 0, :]
    elif case.criterion == "average":
        answer = solution.gain
    verdict = judge(case, answer, truth)
    bound = float(np.max(solution.error_bound))
    verdict["correct"] &= verdict["error"] <= bound + ACCURACY * case.tol
    return truth, verdict | {"error_bound": bound}


def time_peers(
    case: Case,
    settings: Iterable[Setting],
    truth: np.ndarray,
    options: Options,
    cap: float,
    seconds: float | None = None,
) -> list[dict]:
    """Time and check each setting, repeating for `seconds` and stopping a solve at `cap`."""
    results = []
    for setting in settings if options.peers else []:
        result = options.peers.time(case, setting, cap, seconds or options.seconds)
        if "answer" in result:
            result |= judge(case, result.pop("answer"), truth)
        results.append(result)
    return results


def race(
    case: Case,
    settings: Iterable[Setting],
    options: Options,
    solver: Callable[[Case, Any], Any] = solve_case,
    cap: float = 30.0,
) -> dict:
    """Time jaxdp warm, with compilation and from arrays; then each peer, up to `cap` seconds."""
    mdp = jax.block_until_ready(case.model())
    jax.clear_caches()
    solution, first_call = timed(lambda: solver(case, mdp))
    warm = best_time(lambda: solver(case, mdp), options.seconds, 2 if first_call < 5 else 1)
    mdp = None
    timed(case.model)  # building compiles too, and its cache was cleared above
    from_arrays = best_time(lambda: solver(case, case.model()), options.seconds)
    truth, verdict = check(case, solution)
    return {
        "solve": warm,
        "first_call": first_call,
        "from_arrays": from_arrays,
        "tol": case.tol,
        **verdict,
        "peers": time_peers(case, settings, truth, options, cap),
    }


def fastest(row: dict, measure: str) -> dict | None:
    """The best peer that was right, or that was stopped before it could be wrong."""
    valid = [peer for peer in row["peers"] if peer.get("correct") or peer.get("capped")]
    return min(valid, key=lambda peer: peer[measure], default=None)


def against_peer(row: dict, measure: str) -> tuple[str, str, str]:
    """The fastest peer's name and time, and how many times longer it took than jaxdp."""
    peer = fastest(row, measure)
    if peer is None:
        return "–", "–", "–"
    over = "over " if peer.get("capped") else ""
    return peer["peer"], over + duration(peer[measure]), over + ratio(peer[measure] / row[measure])


def race_table(rows: list[dict]) -> str:
    header = ["workload", "warm solve", "fastest peer", "its time", "ratio", "target"]
    header += ["first call", "from arrays", "best peer from arrays"]
    return table(
        header,
        (
            [
                row["name"],
                duration(row["solve"]),
                *against_peer(row, "solve"),
                f"{row['target']:g}×" if row.get("target") else "–",
                duration(row["first_call"]),
                duration(row["from_arrays"]),
                against_peer(row, "from_arrays")[1],
            ]
            for row in rows
        ),
    )


def losses_table(rows: list[dict]) -> str:
    """Each measurement, in rows of any suite, in which a peer was faster."""
    cells = [
        [row["name"], label, duration(row[measure]), *against_peer(row, measure)]
        for row in rows
        for measure, label in {"solve": "warm solve", "from_arrays": "from arrays"}.items()
        if measure in row and "peers" in row
        if (peer := fastest(row, measure)) and peer[measure] < row[measure]
        if not peer.get("capped")
    ]
    header = ["case", "measure", "jaxdp", "peer", "its time", "ratio"]
    return table(header, cells) if cells else "No peer was faster in any case."


def peer_table(rows: list[dict]) -> str:
    """Every setting that ran, and not only the fastest."""

    def cells(peer: dict) -> list[str]:
        if "failed" in peer:
            return ["–", "–", peer["failed"]]
        if peer.get("capped"):
            return [f"over {duration(peer['solve'])}", "–", "stopped"]
        error = f"{peer['error']:.0e}" + ("" if peer["correct"] else ", over the tolerance")
        return [duration(peer["solve"]), duration(peer["from_arrays"]), error]

    return table(
        ["workload", "peer", "warm solve", "from arrays", "error"],
        ([row["name"], peer["peer"], *cells(peer)] for row in rows for peer in row["peers"]),
    )
