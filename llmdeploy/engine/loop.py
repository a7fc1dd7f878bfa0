"""The one thread that drives a loaded model, for as long as there is work."""

import threading

from llmdeploy.errors import LlmdeployError
lazy from llmdeploy.runner.startup import LoadedModel

_HEARTBEAT_SECONDS = 1.0  # how often an idle engine tells a cluster's other hosts that it is alive


class EngineLoop:
    """A subclass says what a step is. Any thread may call the public methods."""

    def __init__(self, loaded: LoadedModel) -> None:
        """Starts the thread, so a subclass calls this last."""
        self.loaded = loaded
        self.runner = loaded.runner
        self.failure: LlmdeployError | None = None  # why it takes no more requests
        # This guards `failure`, `_is_idle`, and changes to the queue of requests.
        self._state_changed = threading.Condition()
        self._is_idle = False
        self._thread = threading.Thread(target=self._loop, name="llmdeploy-engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Fails all requests and refuses new ones, without waiting for the current step."""
        self._set_failure(LlmdeployError("the model has been closed"))

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _has_work(self) -> bool:
        """Is called with `_state_changed` held."""
        raise NotImplementedError

    def _step(self) -> None:
        raise NotImplementedError

    def _fail_all(self, failure: LlmdeployError) -> None:
        raise NotImplementedError

    def _set_failure(self, failure: LlmdeployError) -> None:
        with self._state_changed:
            self.failure = self.failure or failure
            self._state_changed.notify_all()

    def _loop(self) -> None:
        try:
            while self._wait_for_work():
                self._step()
            self.runner.peers.stop_followers()
        except LlmdeployError as error:
            self._set_failure(error)
        except Exception as error:  # the KV cache was donated to the failed step, so it is gone
            self._set_failure(LlmdeployError(f"the model failed: {error}"))
        self._fail_all(self.failure or LlmdeployError())

    def _wait_for_work(self) -> bool:
        """Returns True once there is a step to run, or False if the engine must stop."""
        while True:
            with self._state_changed:
                has_work = self._has_work()
                if self.failure:
                    return False
                if has_work:
                    return True
                self._is_idle = True
                self._state_changed.notify_all()
                was_notified = self._state_changed.wait(_HEARTBEAT_SECONDS)
            if not was_notified:
                self.runner.peers.heartbeat()
