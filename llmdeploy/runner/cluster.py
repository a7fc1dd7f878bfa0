"""Several hosts as one program: rank 0 announces each step, and the others run it too.

Everything travels by JAX's own collectives. Rank 0 also speaks up while idle, so silence means that
a peer is lost.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax._src import distributed

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.plans.model_identity import model_identity
from llmdeploy.plans.plan import ModelPlan
from llmdeploy.progress import log
from llmdeploy.runner.batch import StateCopy
from llmdeploy.spec.profile import Cluster

if TYPE_CHECKING:
    from llmdeploy.runner.model_runner import ModelRunner

SILENCE_SECONDS, _JOIN_SECONDS = 30, 600
_DOWNLOAD_SECONDS = 6 * 3600
COPY, _IDLE, _STOP = -1, -2, -3  # any other order is the index of a step's shape


def join_cluster(cluster: Cluster, rank: int) -> None:
    log.info(
        "Rank %d is waiting for all %d hosts at %s ...", rank, cluster.hosts, cluster.coordinator
    )
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.hosts,
            rank,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOIN_SECONDS,
            heartbeat_timeout_seconds=2 * SILENCE_SECONDS,
            coordinator_bind_address=cluster.coordinator,
            **cluster.mtls,
        )
    except RuntimeError as error:
        raise LlmdeployError(f"cannot join the hosts at {cluster.coordinator}: {error}") from None


class Peers:
    """Those of a plan for one host: none."""

    def broadcast(self, order: int, payload: np.ndarray | None = None) -> None: ...

    def heartbeat(self) -> None:
        self.broadcast(_IDLE)

    def stop_followers(self) -> None:
        self.broadcast(_STOP)

    @contextmanager
    def needed(self) -> Iterator[None]:
        yield


class ClusterPeers(Peers):
    def __init__(self, network: ModelPlan, rank: int) -> None:
        self._rank, self._heard = rank, time.monotonic()
        firsts = {d.process_index: d for d in reversed(jax.devices("cpu"))}
        mesh = jax.sharding.Mesh(np.array([firsts[i] for i in sorted(firsts)]), "host")
        self._device, self._sharding = firsts[rank], jax.NamedSharding(mesh, jax.P("host"))
        self._sum = jax.jit(
            lambda rows: rows.sum(0), out_shardings=jax.NamedSharding(mesh, jax.P())
        )
        self._watching = threading.Event()
        compared = {"model", "weights", "tensors", "capacity", "split", "layer_sites"}
        # Two fine-tunes of one model have the same plan, and would be mixed into nonsense.
        shared = network.model_dump_json(include=compared) + json.dumps(model_identity(network))
        digest = np.frombuffer(hashlib.sha256(shared.encode()).digest()[:8], np.uint8).astype(
            np.int32
        )
        # The first collective waits only 30 s, and one host may still be fetching the model.
        with self.needed():
            assert distributed.global_state.client
            distributed.global_state.client.wait_at_barrier("model", 1000 * _DOWNLOAD_SECONDS)
        if self._total((self._from_first(digest) != digest).astype(np.int32)).any():
            raise InputError("the hosts' plans or model files differ; apply the same on each")

    def _total(self, own: np.ndarray) -> np.ndarray:
        shape, row = (self._sharding.num_devices, len(own)), jax.device_put(own[None], self._device)
        with self.needed():
            total = self._sum(
                jax.make_array_from_single_device_arrays(shape, self._sharding, [row])
            )
            result = np.asarray(total.addressable_data(0))
        self._heard = time.monotonic()
        return result

    def _from_first(self, values: np.ndarray) -> np.ndarray:
        return self._total(values * (self._rank == 0))

    @contextmanager
    def needed(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise LlmdeployError(f"rank {self._rank} lost a peer: {str(error):.200}") from None

    def broadcast(self, order: int, payload: np.ndarray | None = None) -> None:
        self._from_first(np.array([order, 0 if payload is None else len(payload)], np.int32))
        if payload is not None:
            self._from_first(payload)
        self._watch(order)

    def follow(self, runner: ModelRunner) -> None:
        """Runs rank 0's steps until it stops."""
        while True:
            order, size = self._from_first(np.zeros(2, np.int32)).tolist()
            self._watch(order)
            if order == _STOP:
                return
            if order != _IDLE:
                payload = self._from_first(np.zeros(size, np.int32))
                with self.needed():
                    if order == COPY:
                        runner.copy(StateCopy(*payload))
                    else:
                        jax.block_until_ready(runner.run(runner.shapes[order], payload))

    def _watch(self, order: int) -> None:
        """From the first idle moment on: before that, hosts load and compile at their own pace."""

        def watch() -> None:
            while self._watching.is_set():
                if time.monotonic() - self._heard > SILENCE_SECONDS:
                    log.error(
                        "error: rank %d lost a peer: no word for %d s", self._rank, SILENCE_SECONDS
                    )
                    os._exit(LlmdeployError.status)  # a collective cannot be interrupted
                time.sleep(1)

        if order == _STOP:
            self._watching.clear()
            jax.distributed.shutdown()
        elif order == _IDLE and not self._watching.is_set():
            self._watching.set()
            threading.Thread(target=watch, name="llmdeploy-watchdog", daemon=True).start()
