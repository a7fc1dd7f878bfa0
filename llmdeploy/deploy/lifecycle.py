"""Starts, replaces and removes deployments: servers that outlive the command."""

from __future__ import annotations

import http.client
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TextIO
from urllib.parse import urlsplit

import psutil

from llmdeploy.checkpoint.convert import runnable
from llmdeploy.deploy.planning import Wanted, changes, memory_of
from llmdeploy.deploy.records import Record, find, folder_of, locked, log_file, unknown
from llmdeploy.deploy.saved import read_plan
from llmdeploy.engine.fitness import check_machine
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.planner.plan import Plan
from llmdeploy.progress import log
from llmdeploy.serve.listening import DRAIN, READY_FILE, api_key, bind
from llmdeploy.storage import replacing
from llmdeploy.text.tokenizer import Tokenizer

_DRAIN_SECONDS, _STOP_SECONDS = 15 * 60, 15
_LARGEST_KEPT_LOG = 16 << 20


def deploy(wanted: Wanted, rank: int) -> Record:
    """Returns once the deployment is healthy."""
    plan, identity = wanted.plan, wanted.identity()
    if plan.serving.mode != "server":
        raise InputError(f"--detach runs a server, and this recipe's mode is {plan.serving.mode}")
    name, key = (
        f"{plan.name}-rank{rank}" if rank else plan.name,
        None if rank else api_key(plan.serving),
    )
    with locked(name):
        old = find(name)
        while (
            old and old.identity == identity and old.state == "starting"
        ):  # its starter was killed
            time.sleep(0.1)
        if old and old.state == "running":
            if old.identity == identity and _answers(old, key):
                log.info("%s is already running as planned; nothing to do.", name)
                return old
            for change in changes(old, wanted) or ["it does not answer, or has another API key"]:
                log.info("Change: %s", change)
        fallback = read_plan(old.plan_file) if old and old.state == "running" else None
        _check(plan, rank, old if fallback else None)
        environment = _stop(old, drain=True) if old else {}
        try:
            return _start(name, plan, rank, identity, os.environ)
        except LlmdeployError as failure:
            if not (old and fallback):
                raise
            log.info("The new version failed. Restoring the old one ...")
            try:
                _start(name, fallback, rank, old.identity, environment or os.environ)
                outcome = "The old version has been restored."
            except LlmdeployError as second:
                outcome = f"Restoring the old version failed too: {second}"
            raise LlmdeployError(f"{failure}\n{outcome}") from None


def destroy(name: str) -> None:
    """Its folder holds only its record, its plan and its log."""
    with locked(name):
        if not (record := find(name)):
            raise unknown(name)
        _stop(record, drain=False)
        shutil.rmtree(folder_of(name))


def _check(plan: Plan, rank: int, running: Record | None) -> None:
    """Everything that can fail, or take long, while the old version still serves."""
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


def _stop(record: Record, *, drain: bool) -> dict[str, str]:
    """Returns the environment that the process had."""
    environment = {}
    steps = [(signal.SIGTERM, _STOP_SECONDS), (signal.SIGKILL, _STOP_SECONDS)]
    if process := record.process():
        if drain and record.url:
            log.info("Letting the requests in flight finish ...")
            steps.insert(0, (DRAIN, _DRAIN_SECONDS))
        with suppress(psutil.NoSuchProcess):
            environment = process.environ()
            for sent, seconds in steps:
                process.send_signal(sent)
                deadline = time.monotonic() + seconds
                # Its memory and its port are free once it is a zombie, with no other thread left.
                while process.is_running() and (
                    process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
                ):
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.02)
                else:
                    break
    return environment


def _start(
    name: str, plan: Plan, rank: int, identity: str, environment: Mapping[str, str]
) -> Record:
    record = Record(
        name=name,
        run=uuid.uuid4().hex,
        pid=1,
        rank=rank,
        identity=identity,
        memory=memory_of(plan, rank),
    )
    (folder := folder_of(name)).mkdir(exist_ok=True)
    with replacing(record.plan_file) as partial:
        partial.write_text(plan.model_dump_json(), encoding="utf-8")
    if (path := log_file(name)).exists() and path.stat().st_size > _LARGEST_KEPT_LOG:
        path.replace(folder / "log.old")
    with path.open("ab") as output, path.open(errors="replace") as said:
        said.seek(output.tell())
        child = _spawn(record, output.fileno(), environment)
        try:
            (record := record.model_copy(update={"pid": child.pid})).save()
            child.stdin.write(b"\n")  # type: ignore[union-attr]
            child.stdin.close()  # type: ignore[union-attr]
            for stale in (*folder.glob("*.plan.json"), *folder.glob("*.ready")):
                if not stale.name.startswith(record.run):
                    stale.unlink()
            lines: list[str] = []
            while not (ready := record.ready_file.exists()) and child.poll() is None:
                time.sleep(0.05)
                lines += _relay(said)
            lines += _relay(said)
        except BaseException:
            child.terminate()
            raise
    if not ready:
        last = max((i for i, line in enumerate(lines) if line.startswith("error: ")), default=-1)
        cause = "\n".join(lines[last:]).removeprefix("error: ")
        killed = f" (signal {-child.returncode})" * (child.returncode < 0)
        error = LlmdeployError(f"{name} failed to start{killed}: {cause}")
        error.status = child.returncode if child.returncode in (2, 3) else 1
        raise error
    return record


def _spawn(record: Record, output: int, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """It waits for a line, so that no server ever runs without a record."""
    script = 'read -r _ && exec "$0" -P -m llmdeploy apply "$1" --rank "$2" </dev/null'
    paths = [*filter(None, [environment.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    with record.plan_file.open("rb") as mark:
        return subprocess.Popen(
            ["/bin/sh", "-c", script, sys.executable, record.plan_file, str(record.rank)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[mark.fileno()],
            start_new_session=True,
            env={
                **environment,
                READY_FILE: str(record.ready_file),
                "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
            },
        )


def _relay(said: TextIO) -> list[str]:
    for line in (lines := said.read().splitlines()):
        if not line.startswith("error: "):
            log.info("%s", line)
    return lines
