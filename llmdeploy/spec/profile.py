"""The profile schema: one machine, with the basis of every figure."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from llmdeploy.spec.recipe import Family
from llmdeploy.spec.values import Bandwidth, Rate, Size, Strict, choice
from pallas_kernels.tiles import KEY_PATTERN, Tile

InstructionSetName = Literal["avx512-vnni", "avx2", "portable"]  # from the fastest down
Backend = Literal["cuda", "rocm"]
TileKey = Annotated[str, Field(pattern=KEY_PATTERN)]
LinkKind = Literal["separate", "coherent", "shared"]


class Host(Strict):
    name: str = "CPU"
    cores: int = Field(ge=1, le=256)
    instruction_set: Annotated[InstructionSetName, choice(InstructionSetName)]
    memory: Size
    bandwidth: Bandwidth


class Gpu(Strict):
    name: str
    backend: Annotated[Backend, choice(Backend)]
    architecture: str = Field(pattern=r"^(sm_\d{2,3}|gfx[0-9a-f]{3,4})$")
    processors: int = Field(64, ge=1, le=4096)  # streaming multiprocessors or compute units
    memory: Size
    bandwidth: Bandwidth
    matrix_16bit: Rate
    matrix_int8: Rate | None = None

    @model_validator(mode="after")
    def _architecture_suits_backend(self) -> Gpu:
        if self.architecture.startswith("sm_") != (self.backend == "cuda"):
            raise ValueError(f"{self.architecture} is not a {self.backend} architecture")
        return self

    @property
    def runs_pallas(self) -> bool:
        return self.backend == "cuda" and int(self.architecture[3:]) >= 80


class Link(Strict):
    kind: Annotated[LinkKind, choice(LinkKind)] = "separate"
    bandwidth: Bandwidth | None = None


class Profile(Strict):
    name: str = "custom"
    description: str = ""
    host: Host
    gpus: dict[int, Gpu] = {}
    link: Link = Link()
    tiles: dict[TileKey, Tile] = {}  # tuned kernel settings, as `llmdeploy tune` writes them

    @model_validator(mode="after")
    def _one_gpu(self) -> Profile:
        if set(self.gpus) - {0}:
            raise ValueError("only gpus.0 is supported in this version")
        return self

    @property
    def gpu(self) -> Gpu | None:
        return self.gpus.get(0)

    @property
    def best_kernels(self) -> Family:
        return "cpu" if self.gpu is None else "pallas" if self.gpu.runs_pallas else "xla"

    def as_data(self) -> dict[str, Any]:
        """What its TOML file would hold."""
        data = self.model_dump(mode="json", exclude_none=True)
        return {key: value for key, value in data.items() if value}
