"""Which CPUs are worth a thread."""

import subprocess
from collections.abc import Collection
from pathlib import Path

DEVICES = Path("/sys/devices")
LEAST_CAPACITY = (
    0.6  # of the strongest core's. Arm's middle cores have about 0.8, and its little ones 0.4
)


def fast_cores(cpus: Collection[int], devices: Path = DEVICES) -> int:
    """The physical performance cores among these CPUs, or with none, the others.

    SMT siblings share one core's multipliers, and every op would wait for an efficiency core's last task.
    """
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in cpus}
    efficient = _cpu_list(_read(devices / "cpu_atom/cpus"))  # Intel's
    capacities = {cpu: int(_read(each / "cpu_capacity") or 1) for cpu, each in folders.items()}
    least = LEAST_CAPACITY * max(capacities.values())
    fast = [cpu for cpu in cpus if cpu not in efficient and capacities[cpu] >= least] or cpus
    return len({_read(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast})


def _read(file: Path) -> str:
    """Empty where the system does not say."""
    return file.read_text().strip() if file.exists() else ""


def _cpu_list(text: str) -> set[int]:
    """Such as "0-3,8"."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def mac_fast_cores() -> int:
    """Level 0 is the performance cores, or all the physical ones where there is one kind."""
    return int(subprocess.check_output(["sysctl", "-n", "hw.perflevel0.physicalcpu"]))
