"""Passes bytes between the hosts with the devices' own collectives, so there is no other socket."""

import itertools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reef_jax.core.buckets import bucket

SMALLEST_FRAME = 1 << 14


class Wire:
    def __init__(self) -> None:
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        mesh = Mesh(np.reshape(devices, (jax.process_count(), -1)), ("hosts", "local"))
        self._by_host = NamedSharding(mesh, PartitionSpec("hosts"))
        self._sum = jax.jit(
            lambda rows: rows.sum(0), out_shardings=NamedSharding(mesh, PartitionSpec())
        )

    def exchange(self, own: bytes) -> list[bytes]:
        """Every host gives a message, and gets those of all."""
        me, sizes = jax.process_index(), np.zeros(jax.process_count(), np.int32)
        sizes[me] = len(own)
        bounds = np.cumsum([0, *self._total(sizes)]).tolist()
        if not bounds[-1]:
            return [b""] * len(sizes)
        frame = bytearray(bucket(bounds[-1], smallest=SMALLEST_FRAME, per_doubling=1))
        frame[bounds[me] : bounds[me + 1]] = own
        # Each byte is zero on all hosts but one, so the sum never carries.
        joined = self._total(np.frombuffer(frame, np.int32)).tobytes()
        return [joined[start:end] for start, end in itertools.pairwise(bounds)]

    def _total(self, own: np.ndarray) -> np.ndarray:
        return np.asarray(
            self._sum(jax.make_array_from_process_local_data(self._by_host, own[None]))
        )
