"""The benchmark's models, with their cases, their target speeds and their files."""

import shutil
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from llmdeploy.bench.measure import Case, plan_for_cases
from llmdeploy.runner.workers import JobFailed, OutOfTime, Worker
from llmdeploy.spec.loading import load_recipe
from llmdeploy.storage import atomic_write
from tests.kit import make_gguf

DEFAULT_CASE = Case(prompt=2048, gen=128, depth=0, streams=1)
# For each model and case, the prefill and decode to reach on an H200, in tokens a second.
TARGETS = {
    "llama-3-8b": {DEFAULT_CASE: (30_000, 700)},
    "gpt-oss-20b": {
        DEFAULT_CASE: (30_000, 750),
        Case(prompt=2048, gen=128, depth=0, streams=2): (None, 1100),
        Case(prompt=2048, gen=128, depth=0, streams=32): (None, 5000),
        Case(prompt=2048, gen=128, depth=32768, streams=1): (14_000, 560),
    },
    "qwen3.6-27b": {DEFAULT_CASE: (8000, 190)},
    "gpt-oss-120b": {DEFAULT_CASE: (14_000, 500)},
}
H200_BANDWIDTH = 4.8e12
_USABLE_DISK_FRACTION = 0.9


@dataclass
class Model:
    name: str
    cases: list
    profile: str
    header: Path  # a GGUF file, which may be sparse and hold no weights
    file: Path | None = None  # a GGUF file with weights; None if the disk has no room for it
    write_job: Future | None = None  # set while `file` is being written

    def wait_for_file(self, deadline):
        if self.write_job:
            try:
                self.write_job.result(timeout=max(0, deadline - time.monotonic()))
            except TimeoutError:
                raise OutOfTime("the model's file is not ready") from None
            except JobFailed as error:
                print(f"{self.name} gets random weights: {error}", file=sys.stderr)
                self.file = None
            self.write_job = None
        return self.file

    def recipe(self, kernels="pallas"):
        if self.file and self.file.exists():
            model = {"source": str(self.file), "weights": "stored"}
        else:
            model = {"source": str(self.header), "weights": "random"}
        return {"model": model, "profile": self.profile, "kernels": kernels}

    def plan(self, kernels="pallas", tiles=None, settings=(), cases=None):
        """Plans only the step shapes that the cases use, since each takes seconds to compile.

        `tiles` replace the profile's tile settings, unless they are None.
        """
        cases = cases or self.cases
        plan = plan_for_cases(load_recipe(self.recipe(kernels), settings), cases)
        used = {plan.capacity.steps[-1], *(_decode_shape(plan, case.streams) for case in cases)}
        steps = tuple(shape for shape in plan.capacity.steps if shape in used)
        changes = {"capacity": plan.capacity.model_copy(update={"steps": steps})}
        if tiles is not None:
            changes["kernels"] = plan.kernels.model_copy(update={"tiles": tiles})
        return plan.model_copy(update=changes)


def _decode_shape(plan, streams):
    return next(shape for shape in plan.capacity.steps if shape.sequences >= streams)


def prepare_models(names, *, cases, profile, folder):
    """Starts writing random weights, in the order of `names`, for as many as the disk holds."""
    models = []
    free_bytes = _USABLE_DISK_FRACTION * shutil.disk_usage(folder).free
    threads = ThreadPoolExecutor(len(names))
    for name in names:
        if name not in make_gguf.MODELS:  # it is the user's own file
            path = Path(name).resolve()
            models.append(
                Model(path.stem, cases or [DEFAULT_CASE], profile, header=path, file=path)
            )
            continue
        model_cases = cases or list(TARGETS.get(name, [DEFAULT_CASE]))
        model = Model(name, model_cases, profile, header=folder / f"{name}.header.gguf")
        weight_bytes = make_gguf.write(name, model.header).data_bytes
        path = folder / f"{name}.gguf"
        if path.exists():
            model.file = path
        elif weight_bytes < free_bytes:
            free_bytes -= weight_bytes
            model.file = path
            model.write_job = threads.submit(_write_in_worker, name, path)
        models.append(model)
    threads.shutdown(wait=False)
    return models


def _write_in_worker(name, path):
    with Worker({"JAX_PLATFORMS": "cpu"}) as worker:
        worker.call(_write_weights, name, path)


def _write_weights(name, path):
    with atomic_write(path) as temporary:
        make_gguf.write(name, temporary, fill=True)
