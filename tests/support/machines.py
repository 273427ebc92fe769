"""Real machines, as Linux's files describe them.

The i7-1370P, GB10, Xeon, Opteron and POWER9 follow hwloc's recordings, and the M1, Snapdragon and RK3399 listings on
Linux's mailing lists. The Core Ultras, and each list of Intel's efficiency cores, follow the makers' counts.
"""

import os
from dataclasses import dataclass, field

from outrider.host import linux


@dataclass(frozen=True)
class Machine:
    cores: list  # each one's logical processors
    atoms: str = ""
    capacities: list = field(default_factory=list)  # by core
    without_l3: range = range(0)  # of logical processors
    nodes: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)

    def install(self, root, monkeypatch, allowed=None):
        """Puts it in the place of /proc and /sys."""
        files = {"sys/devices/cpu_atom/cpus": self.atoms} if self.atoms else {}
        for index, core in enumerate(self.cores):
            for cpu in core:
                folder = f"sys/devices/system/cpu/cpu{cpu}"
                files[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, core))
                if cpu not in self.without_l3:
                    files[f"{folder}/cache/index3/level"] = 3
                if self.capacities:
                    files[f"{folder}/cpu_capacity"] = self.capacities[index]
        files["sys/devices/system/node/online"] = ",".join(map(str, self.nodes)) or "0"
        files |= {f"sys/devices/system/node/node{node}/cpulist": cpus for node, cpus in self.nodes.items()}
        for name, content in (files | self.files).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(os.fsencode(f"{content}\n"))
        monkeypatch.setattr(linux, "_ROOT", root)
        monkeypatch.setattr(linux, "allowed_cpus", lambda: set(allowed or (cpu for core in self.cores for cpu in core)))


def cores(first, end, threads=1):
    return [tuple(range(cpu, cpu + threads)) for cpu in range(first, end, threads)]


MACHINES = {
    "i7-1370P": Machine(
        cores(0, 12, 2) + cores(12, 20),
        "12-19",
        files={"proc/cpuinfo": "processor\t: 0\nmodel\t\t: 186\nmodel name\t: 13th Gen Intel(R) Core(TM) i7-1370P"},
    ),
    "Ultra 7 155H": Machine(cores(0, 12, 2) + cores(12, 22), "12-21", without_l3=range(20, 22)),
    "Ultra 7 255H": Machine(cores(0, 16), "6-13", without_l3=range(14, 16)),  # its last two are not listed as atoms
    "Ultra 7 258V": Machine(cores(0, 8), "4-7", without_l3=range(4, 8)),
    "GB10": Machine(
        cores(0, 20),
        capacities=[718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024],
        files={
            "proc/cpuinfo": "processor\t: 0\nCPU part\t: 0xd87",
            "sys/class/dmi/id/product_name": "NVIDIA_DGX_Spark",
        },
    ),
    "M1": Machine(cores(0, 8), capacities=[459] * 4 + [1024] * 4, without_l3=range(8)),
    "Snapdragon": Machine(cores(0, 8), capacities=[377] * 4 + [1024] * 4),
    "RK3399": Machine(cores(0, 6), capacities=[381] * 4 + [1024] * 2, without_l3=range(6)),
    "Xeon 4108": Machine([(cpu, cpu + 16) for cpu in range(16)], nodes={0: "0-7,16-23", 1: "8-15,24-31"}),
    "Opteron": Machine(
        cores(0, 48), nodes={node: f"{6 * i}-{6 * i + 5}" for i, node in enumerate([0, 1, 2, 33, 34, 45, 72, 73])}
    ),
    "POWER9": Machine(  # its GPUs are nodes
        cores(0, 16, 4) + cores(88, 104, 4), nodes={0: "0-87", 8: "88-175"} | dict.fromkeys(range(250, 256), "")
    ),
}
