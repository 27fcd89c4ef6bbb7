"""What a CPU offers: vector width, registers, optional instructions and cache sizes."""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from stridewise.base import forking, hardware, settings
from stridewise.base.errors import InputError, UnsupportedError

CACHE_LINE = 64
KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class InstructionSet:
    """A family of CPUs, by all that generated code depends on. It is a part of each cache key."""

    name: str
    architecture: str
    cpu: str
    """LLVM's name for the CPU to compile for."""
    lanes: int
    """float32 values in a vector."""
    registers: int
    needs: tuple[str, ...] = ()
    """The CPU features without which its code cannot run."""
    extras: tuple[str, ...] = ()
    """The features that are used where the CPU has them."""
    has_fma: bool = True
    has_masks: bool = False
    converts_float16: bool = True
    system: str = sys.platform
    """The operating system that will load the code."""

    @property
    def has_bfloat16_dot(self) -> bool:
        return "avx512bf16" in self.extras

    @property
    def has_amx(self) -> bool:
        return "amx-tile" in self.extras

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction adds four products of bytes, or two of 16 bits, to a sum."""
        return "avx512vnni" in self.extras or "avxvnni" in self.extras


_SSE4 = ("sse4.2", "ssse3", "popcnt")
_AVX2 = (*_SSE4, "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd")
_AVX512_EXTRAS = ("avx512bf16", "avx512vnni", "prfchw")
_AMX = ("amx-tile", "amx-int8", "amx-bf16", *_AVX512_EXTRAS)

INSTRUCTION_SETS = (
    InstructionSet("amx", "x86_64", "x86-64-v4", 16, 32, (*_AVX512, *_AMX), _AMX, has_masks=True),
    InstructionSet(
        "avx512", "x86_64", "x86-64-v4", 16, 32, _AVX512, _AVX512_EXTRAS, has_masks=True
    ),
    InstructionSet(
        "avx2-vnni", "x86_64", "x86-64-v3", 8, 16, (*_AVX2, "avxvnni"), ("avxvnni", "prfchw")
    ),
    InstructionSet("avx2", "x86_64", "x86-64-v3", 8, 16, _AVX2, ("prfchw",)),
    InstructionSet(
        "baseline", "x86_64", "x86-64-v2", 4, 16, _SSE4, has_fma=False, converts_float16=False
    ),
    InstructionSet("neon", "aarch64", "generic", 4, 32, extras=("dotprod", "fullfp16")),
)
"""Every instruction set that code can be generated for, best first."""


@dataclass(frozen=True)
class Target:
    """A CPU to plan for: its instruction set, its cache sizes and its number of cores."""

    isa: InstructionSet
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    l3_bytes: int = 8 * MIB
    cores: int = 1
    """The physical cores of the whole machine. They decide only how finely some calls are cut."""
    weak_products: tuple[str, ...] = ()
    """The types whose dot products it runs so slowly that they gain nothing over float32."""

    @property
    def name(self) -> str:
        return self.isa.name

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def registers(self) -> int:
        return self.isa.registers

    @property
    def has_fast_bfloat16(self) -> bool:
        is_fast = self.isa.has_bfloat16_dot and "bfloat16" not in self.weak_products
        return is_fast or self.isa.has_amx


def default_target() -> Target:
    """The best target of this CPU, or the one that the environment asks for."""
    targets, name = host_targets(), settings.target_name()
    for target in targets:
        if name in (None, target.name):
            return target
    choices = ", ".join(target.name for target in targets)
    raise InputError(f"STRIDEWISE_TARGET is {name!r}, but this CPU runs only: {choices}.")


@functools.cache
@forking.held_off()  # llvmlite takes a lock
def host_targets() -> tuple[Target, ...]:
    """Every target that this CPU can execute, best first."""
    # The process's architecture is not the machine's where an Arm system emulates an x86 Python.
    architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    # LLVM does not report Arm's optional instructions on every system.
    is_x86 = architecture == "x86_64"
    features = llvm.get_host_cpu_features() if is_x86 else hardware.system.arm_features()
    if features.get("amx-tile"):
        features["amx-tile"] = hardware.system.enable_amx()
    cores = hardware.cores()
    caches = {f"l{level}_bytes": size for level, size in cache_sizes(cores).items()}
    targets = tuple(
        Target(
            replace(isa, extras=tuple(name for name in isa.extras if features.get(name))),
            cores=len(cores),
            weak_products=weak_products(features),
            **caches,
        )
        for isa in INSTRUCTION_SETS
        if isa.architecture == architecture and all(features.get(name) for name in isa.needs)
    )
    if not targets:
        raise UnsupportedError(
            f"This Python runs on {architecture}, but Stridewise needs x86-64 with SSE4.2, or "
            "AArch64. On a 64-bit CPU, install a 64-bit Python."
        )
    return targets


def amx_is_withheld() -> bool:
    """Whether the CPU has AMX, but the system would not let this process use it."""
    best = host_targets()[0].isa
    if best.architecture != "x86_64" or best.has_amx:
        return False
    with forking.held_off():
        return bool(llvm.get_host_cpu_features().get("amx-tile"))


def weak_products(features: Mapping[str, bool]) -> tuple[str, ...]:
    """The types whose dot products have half the rate of a multiply-add on this x86, or less.

    No flag tells a rate, so this goes by flags that came with the faster designs.
    """
    is_amd = features.get("sse4a")
    has_two_integer_multipliers = features.get("vaes" if is_amd else "clflushopt")
    return ("bfloat16",) * (not is_amd) + ("int16",) * (not has_two_integer_multipliers)


def cache_sizes(cores: Sequence[hardware.Core]) -> dict[int, int]:
    """The bytes of cache to plan for at each level that the system reports, for the first core.

    Plans take L1 and L2 to be a core's own, so they get its share. L3 is what the cores share,
    which on Apple's chips is the whole L2. No plan depends on it, since it varies with the host.
    """
    sizes = {}
    for cache in sorted(cores[0].caches):
        sharers = max(1, sum(bool(core.cpus & cache.cpus) for core in cores))
        if cache.level in (1, 2):
            sizes[cache.level] = cache.size // sharers
        if cache.level == 3 or (cache.level == 2 and sharers > 1):
            sizes[3] = cache.size
    return {level: size for level, size in sorted(sizes.items()) if size >= 16 * KIB}
