"""Devices that are not here, for which XLA can compile all the same.

For a GPU, a few places in JAX ask the live backend about the card. Here they are told of the absent
one, so this module belongs only in a process that runs nothing on a device.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reef_jax.bench.plan.targets import Gpu, Target

# XLA's GpuTargetConfigProto. The versions are those of `jax[cuda13]`, and allow CUDA graphs.
DESCRIPTION = """
gpu_device_info {{
  name: "{gpu.name}" cuda_compute_capability {{ major: {gpu.generation} {features} }}
  core_count: {gpu.cores} fpus_per_core: {gpu.units_in_a_core} clock_rate_ghz: {gpu.clock_ghz}
  device_memory_size: {gpu.memory} memory_bandwidth: {gpu.bandwidth:.0f}
  l2_cache_size: {gpu.l2_cache} shared_memory_per_core: {gpu.shared_memory}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {most_shared}
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.12.0"
}}
platform_name: "CUDA" device_description_str: "{gpu.name}"
"""
STAND_IN = "stand_in_for"


@functools.cache
def absent_devices(target: Target) -> Sequence[jax.Device]:
    if not isinstance(gpu := target.chip, Gpu):
        return topologies.get_topology_desc(target.topology, "tpu").devices
    features = "feature_extension: ACCELERATED_FEATURES" if gpu.generation >= 9 else ""
    description = DESCRIPTION.format(
        gpu=gpu, features=features, most_shared=gpu.shared_memory - 1024
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=target.topology
    ).devices


@contextlib.contextmanager
def lowering_for(target: Target, mesh: Mesh) -> Iterator[None]:
    """Programs for the target are traced and lowered within this."""
    if not isinstance(gpu := target.chip, Gpu):
        yield
        return
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    real_name = cudnn.get_custom_call_name

    def is_at_least(capability: str) -> bool:
        return gpu.generation >= float(capability)

    def stand_in_name(*arguments: Any, **keywords: Any) -> str:
        return STAND_IN + real_name(*arguments, **keywords)

    name = real_name if compiles_cudnn(target) else stand_in_name
    with (
        mock.patch.object(cudnn, "check_compute_capability", is_at_least),
        mock.patch.object(cudnn, "get_custom_call_name", name),
        mock.patch.object(jax, "devices", lambda *_: list(mesh.devices.flat)),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        yield


@functools.cache
def compiles_cudnn(target: Target) -> bool:
    """Whether XLA compiles cuDNN's calls without a card, which from JAX 0.12 on needs a driver.

    If not, an empty call with the same inputs and outputs stands in for each. That leaves the
    memory as it is, since XLA does not ask cuDNN for its workspace without a card either.
    """
    sharding = NamedSharding(Mesh(absent_devices(target)[:1], ("device",)), PartitionSpec())
    heads = jax.ShapeDtypeStruct((1, 128, 1, 128), jnp.bfloat16, sharding=sharding)
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    try:
        jax.jit(attend).lower(heads, heads, heads).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
