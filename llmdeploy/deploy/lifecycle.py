"""Starts, replaces and removes deployments: servers that outlive the command."""

from __future__ import annotations

import http.client
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import psutil

from llmdeploy.deploy import processes
from llmdeploy.deploy.planning import Wanted, changes, memory_of, name_clash
from llmdeploy.deploy.records import Record, find, folder_of, locked, log_file, switcher, unknown
from llmdeploy.deploy.switching import switch_to
from llmdeploy.errors import InputError
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log
from llmdeploy.quantize.convert import runnable
from llmdeploy.runner.cluster_access import check_cluster_access
from llmdeploy.runner.machine_check import check_machine
from llmdeploy.serve.listening import api_keys, bind
from llmdeploy.storage import replacing
from llmdeploy.text.tokenizer import Tokenizer

_LARGEST_KEPT_LOG = 16 << 20


def deploy(wanted: Wanted, rank: int, *, replace: bool = False) -> Record:
    """Returns once the deployment is healthy. `replace` allows stopping another recipe's."""
    plan, identity = wanted.plan, wanted.identity()
    if plan.serving.mode != "server":
        raise InputError(f"--detach runs a server, and this recipe's mode is {plan.serving.mode}")
    name = f"{plan.name}-rank{rank}" if rank else plan.name
    keys = [] if rank else api_keys(plan.serving)
    with locked(name) as lock:
        old = find(name)
        # The command that started this same version may have been killed.
        while old and old.identity == identity and old.state == "starting":
            time.sleep(0.1)
        running = old if old and old.state == "running" else None
        if running and running.identity == identity and _takes_keys(running, keys):
            if replace or not running.origin:
                running.model_copy(update={"origin": wanted.origin}).save()
            log.info("%s is already running as planned; nothing to do.", name)
            return running
        if old and old.process() and not replace and (clash := name_clash(old, wanted)):
            raise InputError(clash)
        if running:
            for change in changes(running, wanted) or ["it does not answer, or has another key"]:
                log.info("Change: %s", change)
        _check(plan, rank, running)
        new = Record(
            name=name,
            run=uuid.uuid4().hex,
            pid=1,  # until it has a process
            rank=rank,
            identity=identity,
            memory=memory_of(plan, rank),
            origin=wanted.origin,
        )
        folder_of(name).mkdir(exist_ok=True)
        with replacing(new.plan_file) as partial:
            partial.write_text(plan.model_dump_json(), encoding="utf-8")
        with _log_relay(name) as relay:
            # One that was still starting may have begun to serve during the checks.
            if old and old.state == "running":
                return switch_to(new, lock, relay)
            if old:
                processes.stop(old, drain=False)
            return processes.start(new, os.environ, relay)


def destroy(name: str) -> None:
    """Its folder holds only its record, its plan and its log."""
    if process := switcher(name):  # it holds the lock for as long as a drain or a start takes
        with suppress(psutil.NoSuchProcess):
            process.kill()
    with locked(name):
        if not (record := find(name)):
            raise unknown(name)
        processes.stop(record, drain=False)
        shutil.rmtree(folder_of(name))


def _check(plan: Plan, rank: int, running: Record | None) -> None:
    """Everything that can fail, or take long, while the old version still serves."""
    check_cluster_access(plan)
    check_machine(plan, rank)
    if not rank and not (running and urlsplit(running.url or "").port == plan.serving.port):
        bind(plan.serving).close()
    for network in filter(None, (plan, plan.draft)):
        if stored := runnable(network):
            for file in {info.file for info in stored[1].tensors.values()}:
                stored[0].fetch(file)
            Tokenizer(stored[1])
    if plan.projector:
        plan.projector.source.folder().fetch(plan.projector.source.file or "")


def _takes_keys(record: Record, keys: list[str]) -> bool:
    return all(_answers(record, key) for key in keys or [""])


def _answers(record: Record, key: str | None) -> bool:
    if not record.url:
        return True  # a rank that only follows
    address = urlsplit(record.url).netloc.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
    with (
        closing(http.client.HTTPConnection(address, timeout=30)) as connection,
        suppress(OSError, http.client.HTTPException),
    ):
        connection.request(
            "GET", "/v1/models", headers={"Host": "localhost", "x-api-key": key or ""}
        )
        return connection.getresponse().status == 200
    return False


@contextmanager
def _log_relay(name: str) -> Iterator[Callable[[], None]]:
    """Yields a function that repeats what the deployment has logged since its last call."""
    path = log_file(name)
    if path.exists() and path.stat().st_size > _LARGEST_KEPT_LOG:
        shutil.copyfile(path, path.with_name("log.old"))
        os.truncate(path, 0)  # in place, since the old version is still appending to it
    path.touch()
    with path.open(encoding="utf-8", errors="replace") as file:
        file.seek(0, os.SEEK_END)

        def relay() -> None:
            for line in file.read().splitlines():
                if not line.startswith("error: "):  # the command reports that itself
                    log.info("%s", line)

        yield relay
