"""Replaces a running version with a new one, in a process that outlives the command.

Once the old version has been told to stop, something must go on to start the new one or to restore
the old. The command cannot promise that, since it may be killed. So it hands the work and the
deployment's lock to a switcher process, and only watches. The two exchange these messages:

    switcher: an empty line, once it has started
    command:  the new version's record, as a line of JSON; without it, nothing is touched
    switcher: the outcome, as JSON with either "record" or "error"
"""

import json
import logging
import os
import select
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from llmdeploy.deploy.processes import (
    POLL_SECONDS,
    start_process,
    stop_process,
    with_package_on_path,
)
from llmdeploy.deploy.records import DeploymentRecord, find_record, log_file, switcher_pid_file
from llmdeploy.errors import LlmdeployError
from llmdeploy.progress import log

# After the fork, the switcher is no child of the command. So it also survives if the command's
# whole process tree is killed.
_SWITCHER_SCRIPT = """
import os
if os.fork() == 0:
    from llmdeploy.deploy.switching import switcher_main
    switcher_main()
"""


def switch_to(
    new: DeploymentRecord, lock_descriptor: int, while_waiting: Callable[[], None]
) -> DeploymentRecord:
    """Starts a switcher from the command, and returns the saved record once `new` is ready."""
    with log_file(new.name).open("ab") as output:
        switcher = subprocess.Popen(
            [sys.executable, "-P", "-c", _SWITCHER_SCRIPT, new.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            pass_fds=[lock_descriptor],
            start_new_session=True,
            env=with_package_on_path(os.environ),
        )
    with switcher:
        assert switcher.stdin and switcher.stdout
        has_started = switcher.stdout.readline()
        if has_started:
            switcher.stdin.write(new.model_dump_json().encode() + b"\n")
            switcher.stdin.flush()
        try:
            while not select.select([switcher.stdout], [], [], POLL_SECONDS)[0]:
                while_waiting()
        except KeyboardInterrupt, SystemExit:
            log.info("The replacement goes on in the background; see `llmdeploy status`.")
            raise
        while_waiting()
        outcome_json = switcher.stdout.read()
    if not outcome_json:
        raise LlmdeployError(f"the replacement of {new.name} was stopped; see `llmdeploy status`")
    outcome = json.loads(outcome_json)
    if "error" in outcome:
        raise LlmdeployError(outcome["error"])
    return DeploymentRecord.model_validate(outcome["record"])


def switcher_main() -> None:
    """Runs in the switcher process, whose one argument is the deployment's name."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    with suppress(BrokenPipeError):  # The command may be gone.
        # The file stays open during the work, by which `switcher_process` recognizes this process.
        with switcher_pid_file(sys.argv[1]).open("w") as pid_file:
            print(os.getpid(), file=pid_file, flush=True)
            os.write(sys.stdout.fileno(), b"\n")
            record_json = sys.stdin.buffer.readline()
            if not record_json.endswith(b"\n"):
                return  # The command ended before it had sent the whole record.
            outcome: dict[str, object]
            try:
                record = _replace_or_restore(DeploymentRecord.model_validate_json(record_json))
                outcome = {"record": record.model_dump()}
            except LlmdeployError as error:
                outcome = {"error": str(error)}
        os.write(sys.stdout.fileno(), json.dumps(outcome).encode())


def _replace_or_restore(new: DeploymentRecord) -> DeploymentRecord:
    old = find_record(new.name)
    assert old
    old_environment = stop_process(old, drain=True)
    try:
        return start_process(new, os.environ)
    except (LlmdeployError, OSError) as start_error:
        log.info("The new version failed. Restoring the old one ...")
        try:
            start_process(old, old_environment or os.environ)
        except (LlmdeployError, OSError) as restore_error:
            raise LlmdeployError(
                f"{start_error}\nRestoring the old version failed too: {restore_error}"
            ) from None
        raise LlmdeployError(f"{start_error}\nThe old version has been restored.") from None
