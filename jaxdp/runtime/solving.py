"""Solving a batch: from the host if it is concrete, and in one program if it is traced."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxdp.arrays import default_device
from jaxdp.program_cache import code_digest
from jaxdp.runtime import tuning
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.checkpoint import Checkpoint, is_recognisable
from jaxdp.runtime.driver import Driver
from jaxdp.runtime.options import HOST_OPTIONS, Options
from jaxdp.runtime.placement import Placement, outside_any_mesh, read_devices
from jaxdp.runtime.progress import Deadline, ProgressBar
from jaxdp.runtime.schedules import for_vmap, like_accelerator
from jaxdp.runtime.slices import Whole, fits_kernel
from jaxdp.runtime.traced import in_one_program, mesh_of
from jaxdp.solution import Solution
from jaxdp.stepping import Light


def solve_from_host(batch: Batch, options: Options, identity: Callable[[], str]) -> Solution:
    """``batch`` holds a model and a `Problem`. ``identity()`` is the job's `fingerprint`."""
    deadline, checkpoint = Deadline(options.get("time_limit")), None
    header: dict[str, str] = {}
    if (path := options.get("checkpoint")) is not None:
        if jax.process_count() > 1 and _spans_processes(batch, options):
            raise ValueError("checkpoint does not work for a solve that spans several processes")
        checkpoint = Checkpoint(path, ("solver checkpoint",))
        # The states that are stored mean something only to this code, on a model padded as this is.
        layout = batch.mdp.num_states, batch.mdp.sweep_entries, batch.axes
        code = f"{code_digest()} {layout}" if is_recognisable(batch.mdp) else ""
        header = {"job": identity(), "code": code}
        batch = _taking_up(checkpoint, header, batch)

    with outside_any_mesh():
        placement = Placement.of(batch, read_devices(options.get("devices")))
        driver = Driver(batch, placement, bool(checkpoint) or deadline.remaining < np.inf)
        if checkpoint and checkpoint.saved:
            driver.restore(checkpoint.saved)
        else:
            driver.start()
        had_work = bool(driver.unfinished)
        members = sum(len(schedule.numbers) for schedule in placement.schedules)
        counted = ("members", members) if batch.shape else ("iterations", None)

        def save() -> None:
            if checkpoint and had_work and (arrays := driver.saved()):
                checkpoint.save(arrays | header)

        with ProgressBar(options.get("progress"), *counted) as bar:

            def attend() -> None:
                if bar.wanted:
                    bar.show(*driver.progress())
                if checkpoint and checkpoint.due and driver.unfinished:
                    save()

            try:
                return driver.run(deadline, attend)
            finally:
                save()


def _spans_processes(batch: Batch, options: Options) -> bool:
    with outside_any_mesh():
        return Placement.of(batch, read_devices(options.get("devices"))).spans_processes


def _taking_up(checkpoint: Checkpoint, header: dict[str, str], batch: Batch) -> Batch:
    """Leave in ``checkpoint.saved`` only what this code can go on from exactly.

    The values of any other release are a starting point, which the proof makes safe.
    """
    saved, (mdp, problem) = checkpoint.saved, batch.operands
    if not saved or (header["code"] and all(str(saved.get(x)) == header[x] for x in header)):
        return batch
    values = saved["values"].reshape(np.size(saved["status"]), -1)
    # The first format has no digest that could still be checked.
    fits = len(values) == batch.size and (values.shape[1] <= mdp.num_states or "job" in saved)
    if str(saved.get("job", header["job"])) != header["job"] or not fits:
        raise ValueError(
            f"{checkpoint.path} is the checkpoint of another model, solver or settings; "
            "give this run another path, or delete that file"
        )
    checkpoint.saved, checkpoint.keep_old = {}, "job" not in saved
    start = np.zeros((batch.size, mdp.num_states), mdp.dtype)
    known = values[:, : mdp.num_states]
    start[:, : known.shape[1]] = np.where(np.isfinite(known), known, 0)
    settings = dataclasses.replace(problem.settings, resumed_values=start.reshape(*batch.shape, -1))
    return Batch.of(mdp, dataclasses.replace(problem, settings=settings))


def solve_traced(batch: Batch, options: Options) -> Solution:
    for name in HOST_OPTIONS:
        if options.get(name) is not None and options.get(name) is not False:
            raise ValueError(
                f"{name} does not work under jit or vmap, where the host cannot step in; "
                "pass the model, or the whole batch, to the solver directly"
            )
    (mdp, problem), platform = batch.operands, default_device().platform
    in_turn = for_vmap(batch, platform) is None and mesh_of(batch) is None
    light = tuning.light(batch.size * mdp.sweep_entries, mdp.num_actions)
    whole = Whole(
        in_turn and fits_kernel(mdp, problem), light if like_accelerator(platform) else Light()
    )
    # Around the schedule too: `vmap` traces a loop again after the function has returned.
    widens = mdp.dtype == np.float32 and problem.algorithm.may_widen
    with jax.enable_x64(widens or jax.enable_x64.value):
        return in_one_program(whole, batch)
