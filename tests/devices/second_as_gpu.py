"""A pytest plugin that places arrays as a machine with a GPU does.

Of two CPU devices, the first is the host and the second, which is JAX's default, plays the GPU.
Run ``python -m pytest -p tests.devices.second_as_gpu``.
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", JAXDP_SCHEDULE="gpu")

import jax

jax.config.update("jax_default_device", jax.devices()[1])
