"""One real card of each generation, with the figures that NVIDIA publishes for it."""

from typing import NamedTuple

from numgraph._cuda.limits import read_limits

KIB, MIB = 2**10, 2**20
#: These are the same in every generation: for a multiprocessor, and then for a block or a thread.
REGISTERS, SCHEDULERS = 2**16, 4
MOST_THREADS, MOST_STATIC_SHARED, MOST_REGISTERS = 1024, 48 * KIB, 255


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    #: What one multiprocessor holds.
    threads: int
    blocks: int
    shared: int
    #: The shared memory that one block can opt in to.
    most_shared: int
    #: The most blocks in a portable cluster.
    cluster: int
    cache: int
    #: In MHz, and the bus in bits.
    clock: int
    memory_clock: int
    bus: int
    #: How many times as fast float32 is as float64.
    ratio: int

    @property
    def reserved(self):
        return self.shared - self.most_shared

    @property
    def attributes(self):
        """The same figures, by the driver's names."""
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MULTIPROCESSOR_COUNT": self.processors,
            "MAX_THREADS_PER_MULTIPROCESSOR": self.threads,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": self.blocks,
            "MAX_REGISTERS_PER_MULTIPROCESSOR": REGISTERS,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.most_shared,
            "RESERVED_SHARED_MEMORY_PER_BLOCK": self.reserved,
            "CLUSTER_LAUNCH": int(self.cluster > 1),
            "L2_CACHE_SIZE": self.cache,
            "CLOCK_RATE": 1000 * self.clock,
            "MEMORY_CLOCK_RATE": 1000 * self.memory_clock,
            "GLOBAL_MEMORY_BUS_WIDTH": self.bus,
            "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": self.ratio,
        }

    @property
    def limits(self):
        return read_limits(self.attributes.__getitem__, range(-5, 1))

    def blocks_held(self, threads, registers, shared):
        """Count the blocks that one multiprocessor holds, with the units in which CUDA hands out its room."""

        def rounded(count, unit):
            return -(-count // unit) * unit

        warps = rounded(threads, 32) // 32
        by_registers = REGISTERS // SCHEDULERS // rounded(32 * registers, 256) * SCHEDULERS // warps
        shared = rounded(shared + self.reserved, 128 if self.capability >= (8, 0) else 256)
        return min(self.blocks, self.threads // 32 // warps, by_registers, self.shared // max(shared, 1))


CARDS = {
    "sm_75": Card("T4", (7, 5), 40, 1024, 16, 64 * KIB, 64 * KIB, 1, 4 * MIB, 1590, 5001, 256, 32),
    "sm_80": Card("A100", (8, 0), 108, 2048, 32, 164 * KIB, 163 * KIB, 1, 40 * MIB, 1410, 1215, 5120, 2),
    "sm_86": Card("RTX 3090", (8, 6), 82, 1536, 16, 100 * KIB, 99 * KIB, 1, 6 * MIB, 1695, 9751, 384, 64),
    "sm_89": Card("L4", (8, 9), 58, 1536, 24, 100 * KIB, 99 * KIB, 1, 48 * MIB, 2040, 6251, 192, 64),
    "sm_90": Card("H100", (9, 0), 132, 2048, 32, 228 * KIB, 227 * KIB, 8, 50 * MIB, 1980, 2619, 5120, 2),
    "sm_100": Card("B200", (10, 0), 148, 2048, 32, 228 * KIB, 227 * KIB, 8, 126 * MIB, 1965, 3996, 7680, 2),
    "sm_120": Card(
        "RTX 5090", (12, 0), 170, 1536, 24, 100 * KIB, 99 * KIB, 8, 96 * MIB, 2407, 14001, 512, 64
    ),
}
H200 = CARDS["sm_90"]._replace(name="H200", cache=60 * MIB, memory_clock=3201, bus=6144)

#: For tests that only look at a plan.
HOPPER = CARDS["sm_90"].limits
