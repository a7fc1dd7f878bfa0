"""The models, their cases and targets, and their files."""

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from llmdeploy.bench.measure import Case, sized_for
from llmdeploy.runner.kernel_check.workers import JobFailed, OutOfTime, Worker
from llmdeploy.spec.loading import load_recipe
from llmdeploy.storage import replacing
from tests.kit import make_gguf

PLAIN = Case(prompt=2048, gen=128, depth=0, streams=1)
# Prefill and decode in tokens a second, on an H200.
TARGETS = {
    "llama-3-8b": {PLAIN: (30_000, 700)},
    "gpt-oss-20b": {
        PLAIN: (30_000, 750),
        Case(2048, 128, 0, 2): (None, 1100),
        Case(2048, 128, 0, 32): (None, 5000),
        Case(2048, 128, 32768, 1): (14_000, 560),
    },
    "qwen3.6-27b": {PLAIN: (8000, 190)},
    "gpt-oss-120b": {PLAIN: (14_000, 500)},
}
H200_BANDWIDTH = 4.8e12


@dataclass
class Model:
    name: str
    cases: list
    profile: str
    header: Path  # its weights may be a hole
    writing: object = None  # a future, if the file is being made
    file: Path | None = None  # with weights; None if the disk has no room for that

    def weights_file(self, deadline):
        if self.writing:
            try:
                self.writing.result(max(0, deadline - time.monotonic()))
            except TimeoutError:
                raise OutOfTime("the model's file is not ready") from None
            except JobFailed as error:
                print(f"{self.name} gets random weights: {error}", file=sys.stderr)
                self.file = None
            self.writing = None
        return self.file

    def recipe(self, kernels="pallas"):
        has_file = self.file and self.file.exists()
        source = {"source": str(self.file)} if has_file else {"source": str(self.header)}
        model = source | {"weights": "stored" if has_file else "random"}
        return {"model": model, "profile": self.profile, "kernels": kernels}

    def plan(self, kernels="pallas", tiles=None, settings=(), cases=None):
        """With only the step sizes that the cases use, since each takes seconds to compile."""
        cases = cases or self.cases
        plan = sized_for(load_recipe(self.recipe(kernels), settings), cases)
        steps = plan.capacity.steps
        used = {steps[-1], *(step_for(plan, case.streams) for case in cases)}
        capacity = plan.capacity.model_copy(update={"steps": tuple(s for s in steps if s in used)})
        own = plan.kernels if tiles is None else plan.kernels.model_copy(update={"tiles": tiles})
        return plan.model_copy(update={"capacity": capacity, "kernels": own})


def step_for(plan, streams):
    return next(step for step in plan.capacity.steps if step.sequences >= streams)


def prepare_models(names, cases, profile, folder):
    """Starts writing random weights, in the order of `names`, for as many as the disk holds."""
    models, room = [], 0.9 * shutil.disk_usage(folder).free
    threads = ThreadPoolExecutor(len(names))
    for name in names:
        if name not in make_gguf.MODELS:
            path = Path(name).resolve()
            models.append(Model(path.stem, cases or [PLAIN], profile, path, file=path))
            continue
        own = cases or list(TARGETS.get(name, [PLAIN]))
        model = Model(name, own, profile, folder / f"{name}.header.gguf")
        size = make_gguf.write(name, model.header).data_bytes
        if (path := folder / f"{name}.gguf").exists():
            model.file = path
        elif size < room:
            room -= size
            model.file, model.writing = path, threads.submit(_write_apart, name, path)
        models.append(model)
    threads.shutdown(wait=False)
    return models


def _write_apart(name, path):
    worker = Worker({"JAX_PLATFORMS": "cpu"})
    try:
        worker.call(_write, name, path)
    finally:
        worker.kill()


def _write(name, path):
    with replacing(path) as partial:
        make_gguf.write(name, partial, fill=True)
