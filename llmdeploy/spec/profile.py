"""The schema of a profile, which describes a machine: its processor, its GPUs and their links.

The field names are a stored format. Profiles and saved plans hold them.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from llmdeploy.spec.recipe import KernelFamily
from llmdeploy.spec.values import Bandwidth, ComputeRate, MemorySize, StrictModel, one_of_literal
from pallas_kernels.tiles import KEY_PATTERN, Tile

InstructionSetName = Literal["avx512-vnni", "avx2", "neon-i8mm", "neon-dot", "portable"]
Backend = Literal["cuda", "rocm", "emulated"]  # An emulated GPU is one of JAX's CPU devices.
TileKey = Annotated[str, Field(pattern=KEY_PATTERN)]
# A GPU has memory of its own behind PCIe (separate) or behind a cache-coherent link (coherent), or
# else it uses the host's memory (shared).
LinkKind = Literal["separate", "coherent", "shared"]
MTLS_FILES = ("mtls_cert_file", "mtls_key_file", "mtls_ca_file")
MAX_CORES = 256
_ARCHITECTURE_PREFIXES = {"cuda": "sm_", "rocm": "gfx", "emulated": "cpu"}
_OLDEST_PALLAS_CAPABILITY = 80  # This is Ampere.


def compute_capability(architecture: str) -> int:
    """Returns 90 for NVIDIA's "sm_90"."""
    return int(architecture[len("sm_") :])


class Host(StrictModel):
    """The processor and its memory."""

    name: str = "CPU"
    cores: int = Field(ge=1, le=MAX_CORES)
    decode_threads: int | None = Field(None, ge=1, le=MAX_CORES)  # The default is all cores.
    instruction_set: Annotated[InstructionSetName, one_of_literal(InstructionSetName)]
    memory: MemorySize
    bandwidth: Bandwidth
    # The CPU's matmul kernels reach these rates on all cores, with Q8_0 and with F32 weights.
    matrix_int8: ComputeRate | None = None
    matrix_float: ComputeRate | None = None


class Gpu(StrictModel):
    """One model of GPU, of which a host has `count`."""

    name: str
    backend: Annotated[Backend, one_of_literal(Backend)]
    architecture: str = Field(pattern=r"^(sm_\d{2,3}|gfx[0-9a-f]{3,4}|cpu)$")
    count: int = Field(1, ge=1, le=64)
    processors: int = Field(64, ge=1, le=4096)  # These are NVIDIA's SMs, or AMD's compute units.
    memory: MemorySize
    bandwidth: Bandwidth
    matrix_16bit: ComputeRate
    matrix_int8: ComputeRate | None = None

    @model_validator(mode="after")
    def _check_architecture(self) -> Gpu:
        if not self.architecture.startswith(_ARCHITECTURE_PREFIXES[self.backend]):
            raise ValueError(f"{self.architecture} is not a {self.backend} architecture")
        return self

    @property
    def runs_pallas(self) -> bool:
        if self.backend != "cuda":
            return False
        return compute_capability(self.architecture) >= _OLDEST_PALLAS_CAPABILITY


class Link(StrictModel):
    """How the GPUs are connected to the host and to each other."""

    kind: Annotated[LinkKind, one_of_literal(LinkKind)] = "separate"
    bandwidth: Bandwidth | None = None  # This is one way, between the host and a GPU.
    peers: Bandwidth | None = None  # This is between two GPUs with a direct link, such as NVLink.


class Cluster(StrictModel):
    """Several hosts, each as the rest of the profile describes."""

    hosts: int = Field(ge=2, le=64)
    coordinator: str = Field(pattern=r"^[\w.:\[\]-]+:\d{1,5}$")  # This is rank 0's ADDRESS:PORT.
    bandwidth: Bandwidth
    # These are PEM files on each host, named as jax.distributed.initialize names them.
    mtls_cert_file: str | None = None
    mtls_key_file: str | None = None
    mtls_ca_file: str | None = None
    mtls_peer_uri_prefix: str | None = Field(None, pattern=r"/$")  # Such as spiffe://example.com/.

    @model_validator(mode="after")
    def _check_mtls_is_complete(self) -> Cluster:
        if self.mtls and not all(self.mtls.get(name) for name in MTLS_FILES):
            raise ValueError(f"mTLS needs all of {', '.join(MTLS_FILES)}")
        return self

    @property
    def mtls(self) -> dict[str, Any]:
        """The mTLS settings that are stated, as keywords for jax.distributed.initialize."""
        return self.model_dump(include={*MTLS_FILES, "mtls_peer_uri_prefix"}, exclude_none=True)


class Profile(StrictModel):
    """The machine that a plan is made for, which need not be this one."""

    name: str = "custom"
    description: str = ""
    host: Host
    gpus: dict[int, Gpu] = {}
    link: Link = Link()
    cluster: Cluster | None = None
    tiles: dict[TileKey, Tile] = {}  # `llmdeploy tune` writes these settings of the GPU kernels.

    @model_validator(mode="after")
    def _check_gpus(self) -> Profile:
        if set(self.gpus) != set(range(len(self.gpus))):
            raise ValueError("number the gpus from 0, without gaps")
        if len({gpu.architecture for gpu in self.gpus.values()}) > 1:
            raise ValueError("all GPUs must have one architecture, since JAX compiles for one")
        if self.cluster and not self.gpus:
            raise ValueError("several hosts need GPUs")
        if self.link.kind == "shared" and len(self.cards) > self.num_hosts:
            raise ValueError("one pool of memory serves one GPU")
        return self

    @property
    def num_hosts(self) -> int:
        """The number of hosts."""
        return self.cluster.hosts if self.cluster else 1

    @property
    def cards(self) -> list[Gpu]:
        """An entry for every physical GPU, host after host. The device gpu:N is item N."""
        cards_of_one_host = [gpu for _, gpu in sorted(self.gpus.items()) for _ in range(gpu.count)]
        return cards_of_one_host * self.num_hosts

    def rank_of_gpu(self, card: int) -> int:
        """Returns the rank of the host that has the GPU with this index in `cards`."""
        return card * self.num_hosts // len(self.cards)

    @property
    def gpu(self) -> Gpu | None:
        """The first GPU. All others have the same architecture."""
        return self.gpus.get(0)

    @property
    def best_kernels(self) -> KernelFamily:
        """The fastest family of kernels that this machine can run."""
        if self.gpu is None or self.gpu.backend == "emulated":
            return "cpu"
        return "pallas" if self.gpu.runs_pallas else "gemm"

    @property
    def ever_run(self) -> str:
        """Whether this release's best kernels have been run on such hardware: "yes" or "never"."""
        on_cpu = self.best_kernels == "cpu"
        return "yes" if on_cpu and self.host.instruction_set == "avx512-vnni" else "never"

    def as_data(self) -> dict[str, Any]:
        """Returns the profile as its TOML file would hold it."""
        data = self.model_dump(mode="json", exclude_none=True)
        return {key: value for key, value in data.items() if value}
