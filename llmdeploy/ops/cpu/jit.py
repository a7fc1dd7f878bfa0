"""Compiles generated code, keeps the object files on disk, and links them into this process."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.storage import atomic_write, cache_dir, source_digest

_link_lock = threading.RLock()


@dataclass(frozen=True)
class Unit(ABC):
    """A compilation unit: generated code that becomes one object file.

    Its fields are all that the code depends on, so they are the key of the cache on disk.
    """

    isa: InstructionSet

    @cached_property
    def symbol(self) -> str:
        """The name of the unit's main function. It changes with the fields and with our source."""
        key = f"{self!r} {source_digest()} {llvmlite.__version__}"
        digest = hashlib.sha256(key.encode()).hexdigest()
        return f"{type(self).__name__.lower()}_{digest[:20]}"

    def requires(self) -> Iterable[Unit]:
        """The units whose functions this one calls."""
        return ()

    @abstractmethod
    def emit(self, module: ir.Module) -> None:
        """Defines the function `self.symbol`, and any others, whose names must start with that."""


def address(unit: Unit, suffix: str = "") -> int:
    """The address of the function named `unit.symbol + suffix`, compiled and linked if need be."""
    with _link_lock:
        _link(unit)
        symbols = _engine().lookup(unit.symbol, unit.symbol + suffix)
        _keep_forever(symbols)
        return symbols[unit.symbol + suffix]


def compile_unit(unit: Unit, machine: llvm.TargetMachine) -> bytes:
    """Returns the object file for `machine`, which may be another architecture than this one."""
    source = ir.Module()
    source.triple = machine.triple
    unit.emit(source)
    module = llvm.parse_assembly(str(source))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    # The generators unroll and vectorize by hand.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@cache
def _link(unit: Unit) -> None:
    library = llvm.JITLibraryBuilder().add_current_process()
    for required in set(unit.requires()):
        library.import_symbol(required.symbol, address(required))
    target_digest = hashlib.sha256(repr(unit.isa.target()).encode()).hexdigest()[:8]
    path = cache_dir("kernels") / f"{unit.symbol}.{target_digest}.o"
    if not path.exists():
        with atomic_write(path) as partial:
            partial.write_bytes(compile_unit(unit, _target_machine(*unit.isa.target())))
    _keep_forever(library.add_object_img(path.read_bytes()).link(_engine(), unit.symbol))


def _target_machine(cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


@cache
def _engine() -> llvm.LLJIT:
    engine = llvm.create_lljit_compiler(_target_machine("", ""), use_jit_link=True)
    _keep_forever(engine)
    return engine


def _keep_forever(handle: llvm.ffi.ObjectRef) -> None:
    """Stops llvmlite from freeing the code, which worker threads still run while Python exits."""
    handle._dispose = lambda: None
