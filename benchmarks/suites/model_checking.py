"""Goal problems, against Storm

The instances and their reference values are from the Quantitative Verification Benchmark Set
(Hartmanns, Klauck, Parker, Quatmann and Ruijters, TACAS 2019, and its contributors; CC BY 4.0). Its
files are not part of jaxdp. Set `JAXDP_QVBS` to a folder that holds them, and every instance that
the suite knows and finds there is listed; without a folder it is skipped.

Storm builds each model, and that is not timed. jaxdp's time runs from a SciPy matrix to the values
and policy of all states, once compiled. Storm's runs from its own matrix to the values of all
states, by the fastest of three sound methods. Both work to a relative error of 1e-6. Storm is
stopped after 2 s plus 8 s for each million states. A ratio below 1× is a loss.
"""

import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxdp
from benchmarks.race import Options, against_peer, fastest
from benchmarks.report import duration, ratio, table
from benchmarks.storm import METHODS, time_storm
from benchmarks.timing import best_time
from jaxdp.interop.umb import Exported

RTOL = 1e-6
COMPILING = 10.0  # seconds that jaxdp's first call, which is not timed, may take beyond the limit


class Instance(NamedTuple):
    file: str
    constants: str
    operator: str  # P for a probability, R for a total reward, T for steps; then min or max
    goal: str
    value: float
    rewards: str = ""
    avoid: str = "false"
    small: bool = False

    def query(self, goal: str, avoid: str) -> str:
        kind, direction = self.operator[0], self.operator[1:]
        named = f'{{"{self.rewards}"}}' if self.rewards else ""
        path = f"F {goal}" if self.avoid == "false" else f"!({avoid}) U {goal}"
        return f"{kind}{named}{direction}=? [{path}]"


INSTANCES = {
    "consensus-4-steps": Instance(
        "consensus.4.prism", "K=4", "Rmax", '"finished"', 1083, "steps", small=True
    ),
    "consensus-4-disagree": Instance(
        "consensus.4.prism", "K=4", "Pmax", '"finished" & !"agree"', 0.15607306398806395, small=True
    ),
    "consensus-6-steps": Instance("consensus.6.prism", "K=2", "Rmin", '"finished"', 432, "steps"),
    "csma-3-2-time": Instance(
        "csma.3-2.prism", "", "Rmax", '"all_delivered"', 105.21135384074029, "time", small=True
    ),
    "csma-4-2-delivery": Instance(
        "csma.4-2.prism",
        "",
        "Pmin",
        '"all_delivered"',
        0.0924505139147953,
        avoid='"collision_max_backoff"',
    ),
    "firewire-deadline": Instance(
        "firewire_dl.prism", "delay=36,deadline=800", "Pmin", "s=9", 0.939453125
    ),
    "wlan-4-cost": Instance(
        "wlan.4.prism", "COL=0", "Rmax", "s1=12 & s2=12", 227297.0264498327, "cost"
    ),
    "zeroconf-collision": Instance(
        "zeroconf.prism", "N=1000,K=4,reset=false", "Pmax", "l=4 & ip=1", 3.6937735268431015e-05
    ),
    "resource-gathering-steps": Instance(
        "resource-gathering.pm",
        "B=400,GOLD_TO_COLLECT=30,GEM_TO_COLLECT=30",
        "Tmin",
        '"success"',
        387.77777777777777,
    ),
    "tireworld-25-goal": Instance("tireworld.25.jani", "", "Pmax", "var15=10", 1),
    # The set does not ask this question. The value is Storm's.
    "tireworld-25-steps": Instance("tireworld.25.jani", "", "Tmin", "var15=10", 3.2),
    "haddad-monmege": Instance("haddad-monmege.pm", "N=100,p=0.7", "Pmax", '"Target"', 0.7),
}


def build(instance: Instance, source: Path, target: Path) -> None:
    """Write the states that the query needs as a UMB file, with the labels "goal" and "avoid"."""
    import stormpy

    if source.suffix == ".jani":
        program = stormpy.parse_jani_model(source)[0]
    else:
        program = stormpy.parse_prism_program(source)
    texts = instance.query(instance.goal, instance.avoid), instance.goal, instance.avoid
    asked = [stormpy.parse_property(text, program) for text in texts]
    program, (query, *sets) = stormpy.instantiate_constants(program, instance.constants, asked)
    model = stormpy.build_model(program, [query])
    for name, formula in zip(("goal", "avoid"), sets, strict=True):
        states = stormpy.model_checking(model, formula).get_truth_values_vector()
        if not model.labeling.contains_label(name):
            model.labeling.add_label(name)
        model.labeling.set_states(name, states)
    options = stormpy.io.UmbExportOptions()
    options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
    stormpy.io.export_to_umb(model, target, options=options)


def solver(instance: Instance, arrays: Exported) -> Callable[..., jaxdp.Solution]:
    """What is timed: building a model from arrays, and solving it."""
    import scipy.sparse

    starts = np.pad(np.cumsum(arrays.branches), (1, 0))
    entries = arrays.probabilities, arrays.successors.astype(np.int32), starts.astype(np.int32)
    matrix = scipy.sparse.csr_array(entries, (len(arrays.branches), arrays.num_states))
    states = np.repeat(np.arange(arrays.num_states), arrays.choices)
    pairs = {"states": states, "actions": np.arange(len(states)) - np.searchsorted(states, states)}
    rewards = arrays.rewards(instance.rewards) if instance.rewards else np.ones(len(states))
    masks, minimize = arrays.masks(), instance.operator.endswith("min")

    def solve(**options: Any) -> jaxdp.Solution:
        mdp = jaxdp.SparseMDP.from_scipy(matrix, rewards, 1.0, minimize=minimize, **pairs)
        if instance.operator.startswith("P"):
            goal, avoid = masks["goal"], masks["avoid"]
            return jaxdp.reach_probability(mdp, goal, avoid, minimize, rtol=RTOL, **options)
        return jaxdp.shortest_path(mdp, masks["goal"], rtol=RTOL, **options)

    return solve


def measure(instance: Instance, source: Path, options: Options) -> dict:
    def is_right(value: float) -> bool:
        return bool(abs(value - instance.value) <= RTOL * instance.value)

    peers: list[dict] = []
    with tempfile.TemporaryDirectory() as folder:
        build(instance, source, path := Path(folder, "model.umb"))
        arrays, query = Exported(path), instance.query('"goal"', '"avoid"')
        limit = 2 + 8e-6 * arrays.num_states
        for method in METHODS if options.peers else ():
            # A method that is already slower than the best one need not finish.
            best = fastest(peers)
            cap = min(limit, best["seconds"] + options.seconds) if best else limit
            peers.append(peer := time_storm(path, query, method, RTOL, cap, options.seconds))
            peer["correct"] = "value" in peer and is_right(peer["value"])

    solve, row = solver(instance, arrays), {"states": arrays.num_states}
    solution = solve(throw=False, time_limit=limit + COMPILING)
    if not solution.converged:
        return row | {"unsolved": jaxdp.Status(int(solution.status)).name.lower(), "storm": peers}
    value = float(np.asarray(solution.values)[arrays.masks()["init"]][0])
    seconds = best_time(solve, options.seconds, at_least=2)
    return row | {"seconds": seconds, "value": value, "correct": is_right(value), "peers": peers}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    if not (folder := os.environ.get("JAXDP_QVBS")):
        return {}
    found = {
        name: partial(measure, instance, source, options)
        for name, instance in INSTANCES.items()
        if (source := min(Path(folder).rglob(instance.file), default=None))
    }
    if not found:
        raise SystemExit(f"JAXDP_QVBS is {folder}, which has no known file such as wlan.4.prism")
    return {name: job for name, job in found.items() if INSTANCES[name].small or not options.quick}


def tables(rows: list[dict]) -> dict[str, str]:
    lines, ratios = [], []
    for row in rows:
        if "unsolved" in row:
            own = f"unsolved: {row['unsolved'].replace('_', ' ')}"
            storm = [*against_peer({"seconds": 1, "peers": row["storm"]})[:2], "–"]
        else:
            own, storm = duration(row["seconds"]), against_peer(row)
            if (peer := fastest(row["peers"])) and not peer.get("capped"):
                ratios.append(peer["seconds"] / row["seconds"])
        lines.append([row["name"], f"{row['states']:,}", own, *storm])
    header = ["instance", "states", "jaxdp", "method", "its time", "ratio"]
    text = table(header, lines)
    if ratios:
        text += (
            f"\n\nOver the {len(ratios)} of {len(rows)} instances that both solved, the geometric "
            f"mean of the ratios is {ratio(statistics.geometric_mean(ratios))}, and the lowest is "
            f"{ratio(min(ratios))}."
        )
    return {"model-checking": text}
