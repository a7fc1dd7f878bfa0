"""Starts, replaces and destroys deployments. This is `apply --detach` and `destroy`."""

import http.client
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import psutil

from llmdeploy.deploy.changes import name_clash, pending_changes
from llmdeploy.deploy.planning import DesiredDeployment, memory_by_pool
from llmdeploy.deploy.processes import ERROR_PREFIX, start_process, stop_process
from llmdeploy.deploy.records import (
    DeploymentRecord,
    deployment_folder,
    find_record,
    lock_deployment,
    log_file,
    require_record,
    switcher_process,
)
from llmdeploy.deploy.switching import switch_to
from llmdeploy.errors import InputError
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import plan_as_json
from llmdeploy.progress import log
from llmdeploy.quantize.convert import prepare_gguf
from llmdeploy.runner.machine_check import check_machine
from llmdeploy.serve.startup import bind_socket, read_api_keys
from llmdeploy.storage import atomic_write
from llmdeploy.text.tokenizer import Tokenizer

_MAX_LOG_BYTES = 16 << 20  # A larger log is rotated at the next start.
_STARTUP_POLL_SECONDS = 0.1
_HEALTH_CHECK_TIMEOUT_SECONDS = 30


def deploy(desired: DesiredDeployment, rank: int, *, replace: bool = False) -> DeploymentRecord:
    """Makes the deployment run the desired plan, and returns its record once it is healthy.

    If it already does, nothing is restarted. `replace` allows stopping a deployment that has the
    same name but came from another recipe.
    """
    plan = desired.plan
    identity = desired.identity()
    if plan.serving.mode != "server":
        raise InputError(f"--detach runs a server, and this recipe's mode is {plan.serving.mode}")
    name = plan.name if rank == 0 else f"{plan.name}-rank{rank}"
    keys = read_api_keys(plan.serving) if rank == 0 else []  # Only rank 0 serves HTTP.
    with lock_deployment(name) as lock_descriptor:
        old = find_record(name)
        # This same version may still be starting, if the command that started it was killed.
        while old and old.identity == identity and old.state == "starting":
            time.sleep(_STARTUP_POLL_SECONDS)
        running = old if old and old.state == "running" else None
        if running and running.identity == identity and _is_healthy(running, keys):
            if replace or not running.origin:
                running.model_copy(update={"origin": desired.origin}).save()
            log.info("%s is already running as planned; nothing to do.", name)
            return running

        if old and old.process() and not replace:
            _refuse_name_clash(old, desired)
        if running:
            for change in pending_changes(running, desired) or [
                "it does not answer, or has another key"
            ]:
                log.info("Change: %s", change)
        _prepare(plan, rank, running)
        new = DeploymentRecord(
            name=name,
            run=uuid.uuid4().hex,
            pid=1,  # This stands in until it has a process.
            rank=rank,
            identity=identity,
            memory=memory_by_pool(plan, rank),
            origin=desired.origin,
        )
        _write_plan_file(new, plan)
        with _relay_log(name) as relay_new_lines:
            # The state is read again, since the old version may have become ready in the meantime.
            if old and old.state == "running":
                return switch_to(new, lock_descriptor, while_waiting=relay_new_lines)
            if old:
                stop_process(old, drain=False)
            return start_process(new, os.environ, while_waiting=relay_new_lines)


def destroy(name: str) -> None:
    """Stops a deployment and removes its folder, which holds no model files."""
    # A switcher would hold the lock for as long as a drain and a start take.
    if switcher := switcher_process(name):
        with suppress(psutil.NoSuchProcess):
            switcher.kill()
    with lock_deployment(name):
        stop_process(require_record(name), drain=False)
        shutil.rmtree(deployment_folder(name))


def _refuse_name_clash(old: DeploymentRecord, desired: DesiredDeployment) -> None:
    if reason := name_clash(old, desired):
        raise InputError(reason)


def _prepare(plan: Plan, rank: int, running: DeploymentRecord | None) -> None:
    """Does all that can fail or take long, while the old version still serves."""
    check_machine(plan, rank)
    old_version_has_port = running and urlsplit(running.url or "").port == plan.serving.port
    if rank == 0 and not old_version_has_port:
        bind_socket(plan.serving).close()
    _fetch_and_check_model(plan)
    if plan.draft:
        _fetch_and_check_model(plan.draft)
    if plan.projector:
        plan.projector.source.folder().fetch(plan.projector.source.file or "")


def _fetch_and_check_model(model_plan: ModelPlan) -> None:
    """Downloads the model, quantizes it if the plan says so, and tries its tokenizer."""
    stored = prepare_gguf(model_plan)
    if stored is None:  # Its weights are random.
        return
    folder, header = stored
    for file_name in {info.file for info in header.tensors.values()}:
        folder.fetch(file_name)
    Tokenizer(header)


def _write_plan_file(record: DeploymentRecord, plan: Plan) -> None:
    deployment_folder(record.name).mkdir(exist_ok=True)
    with atomic_write(record.plan_file) as temporary_path:
        temporary_path.write_text(plan_as_json(plan), encoding="utf-8")


def _is_healthy(record: DeploymentRecord, keys: list[str]) -> bool:
    """Tells whether the server answers, and accepts each of these API keys."""
    url = record.url
    if not url:
        return True  # Ranks other than 0 serve no HTTP.
    return all(_accepts_key(url, key) for key in keys or [""])


def _accepts_key(url: str, key: str) -> bool:
    # A server that listens on all addresses is reached through loopback.
    address = urlsplit(url).netloc.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
    connection = http.client.HTTPConnection(address, timeout=_HEALTH_CHECK_TIMEOUT_SECONDS)
    with closing(connection):
        try:
            connection.request("GET", "/v1/models", headers={"Host": "localhost", "x-api-key": key})
            return connection.getresponse().status == 200
        except OSError, http.client.HTTPException:
            return False


@contextmanager
def _relay_log(name: str) -> Iterator[Callable[[], None]]:
    """Yields a function that shows the user what the deployment has logged since its last call."""
    path = log_file(name)
    if path.exists() and path.stat().st_size > _MAX_LOG_BYTES:
        # It is copied and truncated, not renamed, since the old version still appends to it.
        shutil.copyfile(path, path.with_name("log.old"))
        os.truncate(path, 0)
    path.touch()
    with path.open(encoding="utf-8", errors="replace") as file:
        file.seek(0, os.SEEK_END)

        def relay_new_lines() -> None:
            for line in file.read().splitlines():
                if not line.startswith(ERROR_PREFIX):  # The command reports that error itself.
                    log.info("%s", line)

        yield relay_new_lines
