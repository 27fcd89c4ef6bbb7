"""What macOS says of the hardware through `sysctlbyname`. It has no affinity masks or quotas."""

import ctypes
import math

from stridewise.base.hardware.topology import Cache, Core


def cores() -> list[Core]:
    """The cores of each performance level. macOS does not number CPUs, so the numbers are ours.

    Level 0 is the fastest. The plain `hw` keys describe the slowest, and serve only before
    macOS 12, which has no levels.
    """
    prefixes = [f"hw.perflevel{level}" for level in range(sysctl("hw.nperflevels"))] or ["hw"]
    found: list[Core] = []
    for level, prefix in enumerate(prefixes):
        found += _cores_of(prefix, -level, first=sum(len(core.cpus) for core in found))
    return found


def allowed_cpus() -> frozenset[int]:
    return frozenset(range(sysctl("hw.logicalcpu")))


def cpu_quota() -> float:
    return math.inf


def memory_limit() -> float:
    return sysctl("hw.memsize")


def emulates_x86() -> bool:
    """Whether this process runs under Rosetta."""
    return bool(sysctl("sysctl.proc_translated"))


def arm_features() -> dict[str, bool]:
    """Whether an Arm CPU has each optional feature that kernels use, by LLVM's names."""
    keys = {"dotprod": "FEAT_DotProd", "fullfp16": "FEAT_FP16"}
    return {name: bool(sysctl(f"hw.optional.arm.{key}")) for name, key in keys.items()}


def enable_amx() -> bool:
    """No Mac has Intel's AMX."""
    return False


def sysctl(name: str) -> int:
    """The value of a key of 32 or 64 bits, or 0 if this Mac has no such key."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t()
    )
    return value.value


def _cores_of(prefix: str, speed: int, first: int) -> list[Core]:
    """The cores of one performance level, whose logical CPUs are numbered from `first`."""
    count = sysctl(f"{prefix}.logicalcpu")
    per_core = count // sysctl(f"{prefix}.physicalcpu")
    sizes = [sysctl(f"{prefix}.{name}cachesize") for name in ("l1d", "l2", "l3")]
    per_l2 = sysctl(f"{prefix}.cpusperl2") or per_core
    per_l3 = sysctl(f"{prefix}.cpusperl3") or count

    def block(cpu: int, width: int) -> frozenset[int]:
        start = first + cpu - cpu % width
        return frozenset(range(start, start + width))

    def caches(cpu: int) -> frozenset[Cache]:
        levels = zip((1, 2, 3), sizes, (per_core, per_l2, per_l3), strict=True)
        return frozenset(Cache(n, size, block(cpu, width)) for n, size, width in levels if size)

    return [Core(block(cpu, per_core), speed, caches(cpu)) for cpu in range(0, count, per_core)]
