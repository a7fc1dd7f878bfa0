"""Replaces a running version with a new one, in a process that outlives the command.

Once the old version has been told to stop, something must go on to start the new one or to restore
the old. The command cannot promise that, since it may be killed. So it hands the work and the
deployment's lock to a switcher process, and only watches:

    switcher: an empty line, once it has started
    command:  the new version's record, as a line of JSON; without it, nothing is touched
    switcher: the outcome, as JSON
"""

from __future__ import annotations

import json
import logging
import os
import select
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from llmdeploy.deploy import processes
from llmdeploy.deploy.records import Record, find, log_file, switcher_file
from llmdeploy.errors import LlmdeployError
from llmdeploy.progress import log

# With the fork, the switcher is no child of the command, so killing a process tree misses it too.
_SWITCHER = """
import os
if os.fork() == 0:
    from llmdeploy.deploy.switching import main
    main()
"""


def switch_to(new: Record, lock: int, while_waiting: Callable[[], None]) -> Record:
    """Returns once `new` is ready. `lock` is the file descriptor of the deployment's lock."""
    with log_file(new.name).open("ab") as output:
        switcher = subprocess.Popen(
            [sys.executable, "-P", "-c", _SWITCHER, new.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            pass_fds=[lock],
            start_new_session=True,
            env=processes.with_this_package(os.environ),
        )
    with switcher:
        assert switcher.stdin and switcher.stdout
        if switcher.stdout.readline():
            switcher.stdin.write(new.model_dump_json().encode() + b"\n")
            switcher.stdin.flush()
        try:
            while not select.select([switcher.stdout], [], [], processes.POLL_SECONDS)[0]:
                while_waiting()
        except (KeyboardInterrupt, SystemExit):
            log.info("The replacement goes on in the background; see `llmdeploy status`.")
            raise
        while_waiting()
        report = switcher.stdout.read()
    if not report:
        raise LlmdeployError(f"the replacement of {new.name} was stopped; see `llmdeploy status`")
    outcome = json.loads(report)
    if "error" in outcome:
        raise LlmdeployError(outcome["error"])
    return Record.model_validate(outcome["record"])


def main() -> None:
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    with suppress(BrokenPipeError):  # the command may be gone
        with switcher_file(sys.argv[1]).open("w") as mark:
            print(os.getpid(), file=mark, flush=True)
            os.write(sys.stdout.fileno(), b"\n")
            if not (order := sys.stdin.buffer.readline()).endswith(b"\n"):
                return
            outcome: dict[str, object]
            try:
                outcome = {"record": _switch(Record.model_validate_json(order)).model_dump()}
            except LlmdeployError as error:
                outcome = {"error": str(error)}
        os.write(sys.stdout.fileno(), json.dumps(outcome).encode())


def _switch(new: Record) -> Record:
    old = find(new.name)
    assert old
    old_environment = processes.stop(old, drain=True)
    try:
        return processes.start(new, os.environ)
    except (LlmdeployError, OSError) as failure:
        log.info("The new version failed. Restoring the old one ...")
        try:
            processes.start(old, old_environment or os.environ)
        except (LlmdeployError, OSError) as second:
            raise LlmdeployError(
                f"{failure}\nRestoring the old version failed too: {second}"
            ) from None
        raise LlmdeployError(f"{failure}\nThe old version has been restored.") from None
