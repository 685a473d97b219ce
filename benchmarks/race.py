"""Timing jaxdp and the peers on one case, checking every answer, and comparing the times."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers import Peers, Setting
from benchmarks.reference import ACCURACY, corrected, judge, reference
from benchmarks.report import duration, ratio, table
from benchmarks.scripts import solve_each
from benchmarks.timing import best_time, in_new_processes


@dataclass(frozen=True)
class Options:
    """What the command line tells a suite."""

    quick: bool = False
    peers: Peers | None = None
    variants: int = 3

    @property
    def seconds(self) -> float:
        """How long to keep repeating one measurement."""
        return 0.02 if self.quick else 0.4


def check(case: Case, solution: Any, truth: np.ndarray | None = None) -> tuple[np.ndarray, dict]:
    """The right answer to a case, and the verdict on jaxdp's solution and on its error bound."""
    answer = np.asarray(solution.values)
    truth = reference(case, start=answer) if truth is None else truth
    verdict, bound = judge(case, answer, truth), float(np.max(solution.error_bound))
    verdict["correct"] &= verdict["error"] <= bound + ACCURACY * case.tol
    return truth, verdict | {"error_bound": bound}


def time_peers(
    case: Case, settings: Iterable[Setting], truth: np.ndarray, options: Options, cap: float = 30.0
) -> list[dict]:
    """Time and check each setting, stopping a solve after `cap` seconds."""
    results = []
    for setting in settings if options.peers else []:
        results.append(result := options.peers.time(case, setting, cap, options.seconds))
        if "answer" in result:
            result |= _judge_peer(case, setting, result.pop("answer"), truth)
        if not (result.get("correct") or result.get("capped")):
            print(f"left out {setting}: {result.get('failed', 'wrong answer')}", file=sys.stderr)
    return results


def _judge_peer(case: Case, setting: Setting, answer: np.ndarray, truth: np.ndarray) -> dict:
    if setting.needs_correction or case.criterion == "average":
        answer = corrected(case.member(slice(len(answer))), answer)
    return judge(case, answer, truth)


def race(
    case: Case, settings: list[Setting], options: Options, solve: Callable = Case.solve
) -> tuple[dict, np.ndarray]:
    """A row with the times from the arrays to the answer, once compiled; and the right answer."""
    truth, verdict = check(case, solve(case))
    seconds = best_time(partial(solve, case), options.seconds, at_least=2)
    peers = time_peers(case, settings, truth, options)
    return {"seconds": seconds, "peers": peers, **verdict}, truth


def race_scripts(
    case: Case, setting: Setting | None, options: Options, truth: np.ndarray | None = None
) -> dict:
    """A row with the times of whole scripts, each of which has been run before."""
    [(values, _)], seconds = in_new_processes(partial(solve_each, [case]), runs=2)[-1]
    truth = reference(case, values) if truth is None else truth
    peers = []
    if setting and options.peers and (outcome := options.peers.script(case, setting)):
        verdict = _judge_peer(case, setting, outcome[0], truth)
        peers.append({"peer": str(setting), "seconds": outcome[1], **verdict})
    return {"seconds": seconds, "peers": peers, **judge(case, values, truth)}


def fastest(peers: Iterable[dict], measure: str = "seconds") -> dict | None:
    """The best peer that was right, or that was stopped before it could be wrong."""
    valid = [peer for peer in peers if peer.get("correct") or peer.get("capped")]
    return min(valid, key=lambda peer: peer[measure], default=None)


def against_peer(row: dict, measure: str = "seconds") -> tuple[str, str, str]:
    """The fastest peer's name and time, and how many times longer it took than jaxdp."""
    peer = fastest(row.get("peers", []), measure)
    if peer is None:
        return "–", "–", "–"
    over = "over " if peer.get("capped") else ""
    return peer["peer"], over + duration(peer[measure]), over + ratio(peer[measure] / row[measure])


def race_table(rows: Iterable[dict]) -> str:
    cells = ([r.get("label", r["name"]), duration(r["seconds"]), *against_peer(r)] for r in rows)
    return table(["case", "jaxdp", "alternative", "its time", "ratio"], cells)


def losses_table(rows: list[dict]) -> str:
    """Each row of any suite, and each part of one, in which a peer was faster."""
    losses = [
        {"name": row["name"]} | part
        for row in rows
        for part in [row, *row.get("parts", [])]
        if (peer := fastest(part.get("peers", []))) and not peer.get("capped")
        if peer["seconds"] < part["seconds"]
    ]
    return race_table(losses) if losses else "No alternative was faster in any case."
