"""From a routine to the address of its machine code, through LLVM and the cache."""

import functools
import os
import sys
import threading

import llvmlite
import llvmlite.binding as llvm

from stridewise import cache
from stridewise.codegen.kernel import Routine
from stridewise.codegen.target import InstructionSet, host_targets

_lock = threading.RLock()
_addresses: dict[Routine, int] = {}

if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM halfway through a compile.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def address_of(routine: Routine) -> int:
    """Compile or load the routine, once per process. The code is never unloaded."""
    address = _addresses.get(routine)
    if address is None:
        with _lock:
            address = _addresses.get(routine) or _addresses.setdefault(routine, _load(routine))
    return address


def loaded_routines() -> list[Routine]:
    return list(_addresses)


def object_code(routine: Routine, symbol: str = "kernel") -> bytes:
    with _lock:
        return bytes(_machine(routine.isa).emit_object(_module(routine, symbol)))


def assembly(routine: Routine) -> str:
    with _lock:
        return str(_machine(routine.isa).emit_assembly(_module(routine, "kernel")))


def _load(routine: Routine) -> int:
    key = cache.digest(repr(routine), llvmlite.__version__, _triple(routine.isa))
    symbol = f"{type(routine.kernel).__name__}_{key}"
    stored = cache.load("code", key)
    code = object_code(routine, symbol) if stored is None else bytes(stored)
    if stored is None:
        cache.store("code", key, code)
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


def _module(routine: Routine, symbol: str) -> llvm.ModuleRef:
    machine = _machine(routine.isa)
    # A context keeps every constant that it has seen, so each module gets its own.
    module = llvm.parse_assembly(routine.source(symbol), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are scheduled by hand, so they need only to be put in registers and tidied.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module


def _triple(isa: InstructionSet) -> str:
    system = llvm.get_process_triple().partition("-")[2]
    # MCJIT loads ELF on Windows too.
    return f"{isa.architecture}-{system}{'-elf' if sys.platform == 'win32' else ''}"


def _new_machine(isa: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{name}" for name in isa.extras]
    if isa.architecture == "aarch64":
        features += ["+neon", "+reserve-x18"]  # Apple and Windows keep x18 for themselves
    return llvm.Target.from_triple(_triple(isa)).create_target_machine(
        cpu=isa.cpu, features=",".join(features), opt=2, reloc="pic", codemodel="small"
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    # llvmlite's memory manager keeps an object's code and constants within reach of each other.
    machine = _new_machine(host_targets()[0].isa)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
