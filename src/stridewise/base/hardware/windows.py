"""What Windows says of the hardware, and of the limits on this process's job object.

Windows puts logical CPUs in processor groups of up to 64. Here, CPU 3 of group 1 is number 67.
The formats below are those of the structures in `winnt.h`, on 64 bits.
"""

import ctypes
import math
import struct
import sys
from collections.abc import Iterator
from typing import Any

from stridewise.base.hardware.topology import Cache, Core

_GROUP_SIZE = 64
_RELATION_CORE, _RELATION_CACHE, _RELATION_ALL = 0, 2, 0xFFFF
_UNIFIED_CACHE, _DATA_CACHE = 0, 2
_JOB_EXTENDED_LIMITS, _JOB_CPU_RATE = 9, 15
_LIMITS_PROCESS_MEMORY, _LIMITS_JOB_MEMORY = 0x100, 0x200
_RATE_ENABLED, _RATE_HARD_CAP, _RATE_MIN_MAX = 0x1, 0x4, 0x10
_WHOLE_MACHINE_RATE = 10_000
_MACHINE_ARM64 = 0xAA64
_AMX_TILE_DATA = 1 << 18
_ARM_DOT_PRODUCT = 43
_THIS_PROCESS = ctypes.c_void_p(-1)

kernel32: Any = None
if sys.platform == "win32":
    kernel32 = ctypes.WinDLL("kernel32")


def cores() -> list[Core]:
    """The cores of every processor group. Their speed is Windows's efficiency class."""
    bare, caches = [], []
    for relation, record in _processor_records():
        if relation == _RELATION_CORE:
            speed, groups = struct.unpack_from("<xB20xH", record)
            bare.append(Core(_cpus(record[24:], groups), speed))
        elif relation == _RELATION_CACHE:
            level, size, kind, groups = struct.unpack_from("<B3xII18xH", record)
            if kind in (_UNIFIED_CACHE, _DATA_CACHE):  # Windows 10 leaves `groups` at 0
                caches.append(Cache(level, size, _cpus(record[32:], groups or 1)))
    return [
        core._replace(caches=frozenset(cache for cache in caches if core.cpus & cache.cpus))
        for core in bare
    ]


def allowed_cpus() -> frozenset[int]:
    """The logical CPUs that this process's threads may run on.

    From Windows 11 a process spans all processor groups. Before that, it stays in one.
    """
    import psutil

    groups, count = (ctypes.c_uint16 * 64)(), ctypes.c_uint16(64)
    is_known = kernel32.GetProcessGroupAffinity(_THIS_PROCESS, ctypes.pointer(count), groups)
    if is_known and count.value > 1:
        sizes = {group: kernel32.GetActiveProcessorCount(group) for group in groups[: count.value]}
        return frozenset(_GROUP_SIZE * group + n for group in sizes for n in range(sizes[group]))
    return frozenset(_GROUP_SIZE * groups[0] + n for n in psutil.Process().cpu_affinity())


def cpu_quota() -> float:
    """The CPUs' worth of time that the job grants: infinite if it sets no cap."""
    flags, rate, highest_rate = _job_information(_JOB_CPU_RATE, "<IHH")
    if not (flags & _RATE_ENABLED and flags & (_RATE_HARD_CAP | _RATE_MIN_MAX)):
        return math.inf
    cap = highest_rate if flags & _RATE_MIN_MAX else rate
    # A whole number of CPUs was rounded down to make the rate, so round that up again.
    return float((cap + 1) * kernel32.GetActiveProcessorCount(0xFFFF) / _WHOLE_MACHINE_RATE)


def memory_limit() -> float:
    """The machine's bytes of memory, or the job's limit if that is less."""
    import psutil

    flags, for_process, for_job = _job_information(_JOB_EXTENDED_LIMITS, "<16xI92xQQ16x")
    limits = {_LIMITS_PROCESS_MEMORY: for_process, _LIMITS_JOB_MEMORY: for_job}
    installed: int = psutil.virtual_memory().total
    return min([installed, *(limit for flag, limit in limits.items() if flags & flag)])


def arm_features() -> dict[str, bool]:
    """Whether an Arm CPU has each optional feature that kernels use, by LLVM's names.

    Older versions of Windows have no flag for float16, but Arm's cores got both features together.
    """
    has_both = bool(kernel32.IsProcessorFeaturePresent(_ARM_DOT_PRODUCT))
    return {"dotprod": has_both, "fullfp16": has_both}


def enable_amx() -> bool:
    """Whether the system saves AMX's registers for each thread. It needs no request."""
    kernel32.GetEnabledXStateFeatures.restype = ctypes.c_uint64
    return bool(kernel32.GetEnabledXStateFeatures() & _AMX_TILE_DATA)


def emulates_x86() -> bool:
    """Whether the machine is an Arm one, on which an x86 process is emulated."""
    process, native = ctypes.c_uint16(), ctypes.c_uint16()
    kernel32.IsWow64Process2(_THIS_PROCESS, ctypes.pointer(process), ctypes.pointer(native))
    return native.value == _MACHINE_ARM64


def _processor_records() -> Iterator[tuple[int, bytes]]:
    """The kind and the body of each SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX."""
    size = ctypes.c_uint32()
    kernel32.GetLogicalProcessorInformationEx(_RELATION_ALL, None, ctypes.pointer(size))
    buffer = ctypes.create_string_buffer(size.value)
    if kernel32.GetLogicalProcessorInformationEx(_RELATION_ALL, buffer, ctypes.pointer(size)):
        records = buffer.raw[: size.value]
        while records:
            relation, length = struct.unpack_from("<II", records)
            yield relation, records[8:length]
            records = records[length:]


def _cpus(affinities: bytes, count: int) -> frozenset[int]:
    """The CPUs in an array of GROUP_AFFINITY."""
    return frozenset(
        _GROUP_SIZE * group + bit
        for mask, group in struct.iter_unpack("<QH6x", affinities[: 16 * count])
        for bit in range(mask.bit_length())
        if mask >> bit & 1
    )


def _job_information(kind: int, layout: str) -> tuple[int, ...]:
    """The fields of one kind of information on this process's job: zeros if it is in none."""
    buffer = ctypes.create_string_buffer(struct.calcsize(layout))
    kernel32.QueryInformationJobObject(None, kind, buffer, len(buffer), None)
    return struct.unpack(layout, buffer.raw)
