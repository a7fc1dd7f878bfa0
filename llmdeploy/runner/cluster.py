"""Multi-host execution: rank 0 broadcasts each step, and the other hosts run it too.

Every message travels by JAX's own collectives. Rank 0 sends heartbeats while it is idle, so a
long silence means that a peer is lost.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.progress import log
from llmdeploy.runner import jax_private
from llmdeploy.runner.cache_copy import CacheCopy
from llmdeploy.runner.plan_keys import cluster_digest
from llmdeploy.spec.profile import Cluster
lazy from llmdeploy.runner.model_runner import ModelRunner

_PEER_TIMEOUT_SECONDS = 30
_JOIN_TIMEOUT_SECONDS = 600
_DOWNLOAD_TIMEOUT_SECONDS = 6 * 3600
_COMPARED_DIGEST_BYTES = 8

# The commands that rank 0 broadcasts. Any other command is the index of a step shape to run.
CACHE_COPY_COMMAND = -1
_HEARTBEAT = -2
_STOP = -3


def join_cluster(cluster: Cluster, rank: int) -> None:
    """Connects to the coordinator, and waits until every host has."""
    log.info(
        "Rank %d is waiting for all %d hosts at %s ...", rank, cluster.hosts, cluster.coordinator
    )
    try:
        jax.distributed.initialize(
            coordinator_address=cluster.coordinator,
            num_processes=cluster.hosts,
            process_id=rank,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOIN_TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=2 * _PEER_TIMEOUT_SECONDS,
            coordinator_bind_address=cluster.coordinator,
            **cluster.mtls,
        )
    except RuntimeError as error:
        raise LlmdeployError(f"cannot join the hosts at {cluster.coordinator}: {error}") from None


class Peers:
    """The other hosts that run a model. This base class is for a single host, and does nothing."""

    def broadcast(self, command: int, payload: np.ndarray | None = None) -> None:
        """Sends a command, and its int32 payload if it has one, from rank 0 to the other hosts."""

    def heartbeat(self) -> None:
        """Tells the other hosts that rank 0 is alive, although it has no step to run."""
        self.broadcast(_HEARTBEAT)

    def stop_followers(self) -> None:
        self.broadcast(_STOP)

    @contextmanager
    def reporting_lost_peer(self) -> Iterator[None]:
        """Wraps work that needs every host, and reports its failure as the loss of a peer."""
        yield


class ClusterPeers(Peers):
    """The hosts of a cluster. Creating it waits for all of them, and compares their plans."""

    def __init__(self, plan: ModelPlan, rank: int) -> None:
        self._rank = rank
        self._last_message_time = time.monotonic()
        self._is_watchdog_running = threading.Event()

        # Messages travel between the first CPU device of each host.
        cpu_of_rank = {device.process_index: device for device in reversed(jax.devices("cpu"))}
        cpus = np.array([cpu_of_rank[host] for host in sorted(cpu_of_rank)])
        mesh = jax.sharding.Mesh(cpus, "host")
        self._device = cpu_of_rank[rank]
        self._one_row_per_host = jax.NamedSharding(mesh, jax.P("host"))
        replicated = jax.NamedSharding(mesh, jax.P())
        self._sum_rows = jax.jit(lambda rows: rows.sum(0), out_shardings=replicated)
        self._check_same_plan(plan)

    def _check_same_plan(self, plan: ModelPlan) -> None:
        digest = np.array(list(cluster_digest(plan)[:_COMPARED_DIGEST_BYTES]), np.int32)
        # The first collective waits only 30 s, and one host may still be fetching the model.
        with self.reporting_lost_peer():
            jax_private.wait_at_barrier("model", _DOWNLOAD_TIMEOUT_SECONDS)
        differences = self._from_rank_zero(digest) != digest
        if self._all_reduce(differences.astype(np.int32)).any():
            raise InputError("the hosts' plans or model files differ; apply the same on each")

    def _all_reduce(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of every host's vector."""
        shape = (self._one_row_per_host.num_devices, len(values))
        row = jax.device_put(values[None], self._device)
        with self.reporting_lost_peer():
            rows = jax.make_array_from_single_device_arrays(shape, self._one_row_per_host, [row])
            total = np.asarray(self._sum_rows(rows).addressable_data(0))
        self._last_message_time = time.monotonic()
        return total

    def _from_rank_zero(self, values: np.ndarray) -> np.ndarray:
        """Returns rank 0's vector on every host. The others pass any vector of the same size."""
        return self._all_reduce(values if self._rank == 0 else np.zeros_like(values))

    @contextmanager
    def reporting_lost_peer(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise LlmdeployError(f"rank {self._rank} lost a peer: {str(error):.200}") from None

    def broadcast(self, command: int, payload: np.ndarray | None = None) -> None:
        payload_size = 0 if payload is None else len(payload)
        self._from_rank_zero(np.array([command, payload_size], np.int32))
        if payload is not None:
            self._from_rank_zero(payload)
        self._update_watchdog(command)

    def follow(self, runner: ModelRunner) -> None:
        """Runs the commands of rank 0 until it stops."""
        while True:
            command, payload_size = self._from_rank_zero(np.zeros(2, np.int32)).tolist()
            self._update_watchdog(command)
            if command == _STOP:
                return
            if command == _HEARTBEAT:
                continue
            payload = self._from_rank_zero(np.zeros(payload_size, np.int32))
            with self.reporting_lost_peer():
                if command == CACHE_COPY_COMMAND:
                    runner.copy(CacheCopy.unpack(payload))
                else:
                    jax.block_until_ready(runner.run(runner.shapes[command], payload))

    def _update_watchdog(self, command: int) -> None:
        """Starts the watchdog at the first heartbeat, and leaves the cluster at a stop.

        Before the first heartbeat, the hosts load and compile at their own pace.
        """
        if command == _STOP:
            self._is_watchdog_running.clear()
            jax.distributed.shutdown()
        elif command == _HEARTBEAT and not self._is_watchdog_running.is_set():
            self._is_watchdog_running.set()
            threading.Thread(target=self._watchdog, name="llmdeploy-watchdog", daemon=True).start()

    def _watchdog(self) -> None:
        while self._is_watchdog_running.is_set():
            if time.monotonic() - self._last_message_time > _PEER_TIMEOUT_SECONDS:
                message = "error: rank %d lost a peer: no word for %d s"
                log.error(message, self._rank, _PEER_TIMEOUT_SECONDS)
                os._exit(LlmdeployError.status)  # a collective cannot be interrupted
            time.sleep(1)
