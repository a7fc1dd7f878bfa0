"""The profile schema: one machine, with the basis of every figure."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from llmdeploy.spec.recipe import Family
from llmdeploy.spec.values import Bandwidth, Rate, Size, Strict, choice
from pallas_kernels.tiles import KEY_PATTERN, Tile

InstructionSetName = Literal["avx512-vnni", "avx2", "neon-i8mm", "neon-dot", "portable"]
Backend = Literal["cuda", "rocm", "emulated"]  # an emulated GPU is one of JAX's CPU devices
TileKey = Annotated[str, Field(pattern=KEY_PATTERN)]
LinkKind = Literal["separate", "coherent", "shared"]
MTLS_FILES = ("mtls_cert_file", "mtls_key_file", "mtls_ca_file")


class Host(Strict):
    name: str = "CPU"
    cores: int = Field(ge=1, le=256)
    decode_threads: int | None = Field(None, ge=1, le=256)  # default: all cores
    instruction_set: Annotated[InstructionSetName, choice(InstructionSetName)]
    memory: Size
    bandwidth: Bandwidth
    matrix_int8: Rate | None = None  # what the CPU kernels reach on all cores, with Q8_0 weights
    matrix_float: Rate | None = None  # and with F32 weights


class Gpu(Strict):
    name: str
    backend: Annotated[Backend, choice(Backend)]
    architecture: str = Field(pattern=r"^(sm_\d{2,3}|gfx[0-9a-f]{3,4}|cpu)$")
    count: int = Field(1, ge=1, le=64)  # of such cards
    processors: int = Field(64, ge=1, le=4096)  # streaming multiprocessors or compute units
    memory: Size
    bandwidth: Bandwidth
    matrix_16bit: Rate
    matrix_int8: Rate | None = None

    @model_validator(mode="after")
    def _architecture_suits_backend(self) -> Gpu:
        prefix = {"cuda": "sm_", "rocm": "gfx", "emulated": "cpu"}[self.backend]
        if not self.architecture.startswith(prefix):
            raise ValueError(f"{self.architecture} is not a {self.backend} architecture")
        return self

    @property
    def runs_pallas(self) -> bool:
        return self.backend == "cuda" and int(self.architecture[3:]) >= 80


class Link(Strict):
    kind: Annotated[LinkKind, choice(LinkKind)] = "separate"
    bandwidth: Bandwidth | None = None  # one way, between the host and a GPU
    peers: Bandwidth | None = None  # between two GPUs, if they have a link of their own


class Cluster(Strict):
    """Several hosts, each as the rest of the profile describes."""

    hosts: int = Field(ge=2, le=64)
    coordinator: str = Field(pattern=r"^[\w.:\[\]-]+:\d{1,5}$")  # rank 0's address, and a port
    bandwidth: Bandwidth
    # PEM files on each host, named as jax.distributed.initialize names them.
    mtls_cert_file: str | None = None
    mtls_key_file: str | None = None
    mtls_ca_file: str | None = None
    mtls_peer_uri_prefix: str | None = Field(None, pattern=r"/$")  # such as spiffe://example.com/

    @model_validator(mode="after")
    def _all_files_or_none(self) -> Cluster:
        if self.mtls and not all(self.mtls.get(name) for name in MTLS_FILES):
            raise ValueError(f"mTLS needs all of {', '.join(MTLS_FILES)}")
        return self

    @property
    def mtls(self) -> dict[str, Any]:
        """The mTLS settings that are given."""
        return self.model_dump(include={*MTLS_FILES, "mtls_peer_uri_prefix"}, exclude_none=True)


class Profile(Strict):
    name: str = "custom"
    description: str = ""
    host: Host
    gpus: dict[int, Gpu] = {}
    link: Link = Link()
    cluster: Cluster | None = None
    tiles: dict[TileKey, Tile] = {}  # tuned kernel settings, as `llmdeploy tune` writes them

    @model_validator(mode="after")
    def _usable_together(self) -> Profile:
        if set(self.gpus) != set(range(len(self.gpus))):
            raise ValueError("number the gpus from 0, without gaps")
        if len({gpu.architecture for gpu in self.gpus.values()}) > 1:
            raise ValueError("all GPUs must have one architecture, since JAX compiles for one")
        if self.cluster and not self.gpus:
            raise ValueError("several hosts need GPUs")
        if self.link.kind == "shared" and len(self.cards) > self.hosts:
            raise ValueError("one pool of memory serves one GPU")
        return self

    @property
    def hosts(self) -> int:
        return self.cluster.hosts if self.cluster else 1

    @property
    def cards(self) -> list[Gpu]:
        """Every GPU, host after host: gpu:N is the Nth."""
        return [gpu for _, gpu in sorted(self.gpus.items()) for _ in range(gpu.count)] * self.hosts

    def host_of(self, card: int) -> int:
        return card * self.hosts // len(self.cards)

    @property
    def gpu(self) -> Gpu | None:
        return self.gpus.get(0)

    @property
    def best_kernels(self) -> Family:
        if self.gpu is None or self.gpu.backend == "emulated":
            return "cpu"
        return "pallas" if self.gpu.runs_pallas else "gemm"

    @property
    def ever_run(self) -> str:
        """Whether this release's developers have run its best kernels on such hardware."""
        on_cpu = self.best_kernels == "cpu"
        return "yes" if on_cpu and self.host.instruction_set == "avx512-vnni" else "never"

    def as_data(self) -> dict[str, Any]:
        """What its TOML file would hold."""
        data = self.model_dump(mode="json", exclude_none=True)
        return {key: value for key, value in data.items() if value}
