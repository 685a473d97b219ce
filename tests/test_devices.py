"""Choosing a device, and the cases that need a process with other devices than this one's."""

import shutil
import subprocess

import jax
import pytest

import jaxdp
from tests.test_long_runs import ring

# A network of its own with only loopback, so that nothing that JAX or gloo opens is reachable.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]


def cpus(count):
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count), "JAXDP_SCHEDULE": ""}


@pytest.mark.parametrize(
    "devices, message",
    [
        ("abacus", "no 'abacus' devices"),
        ([], "devices must be"),
        (2, "devices must be"),
        (jax.devices()[:1] * 2, "twice"),
    ],
)
@pytest.mark.slow
def test_bad_devices_are_refused(devices, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.solve(ring(0.9), devices=devices)


@pytest.mark.slow
def test_four_devices(python):
    with python("-m", "pytest", "-xq", "tests/devices/four.py", **cpus(4)) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output


@pytest.mark.slow
def test_two_processes(python):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace, to keep the test on loopback")
    with python("-m", "tests.devices.two_processes", prefix=ISOLATED, **cpus(2)) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
