"""Estimates a program's time on an NVIDIA H100, with no GPU: `pip install ".[h100-estimate]"`.

XLA's own GPU compiler emits the program, so its kernels, bytes and operations are counts. The time
is a model: a kernel costs a launch, plus the longer of its memory traffic and its products. It
knows nothing of caches, tile shapes, waits for the host, or the time of collectives.
"""

import math
import re
import time
from collections import Counter
from importlib.resources import files
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

LAUNCH_SECONDS = 2e-6
BYTES_A_SECOND = 3e12
FLOPS_A_SECOND = {"16 bits": 700e12, "tf32": 350e12, "float32": 50e12}

DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}

NO_KERNEL = re.compile(r"parameter|constant|bitcast|.*tuple.*|opt-barrier|.*-id|after-all|.*-done")
SLICES = ("slice", "dynamic-slice")
COLLECTIVE = re.compile(r"all-.*|collective-.*|reduce-scatter.*|async-start")


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list[str]
    attributes: str


def h100s(count=1):
    """Devices to compile for. Nothing can run on them."""
    jax.devices()  # Loads the plugin.
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    machine = topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology=f"1x1x{count}"
    )
    return machine.devices


def estimate(function, *arguments, rare_share=lambda branch: 0.5, **jit_options):
    """The counts of one device, for arguments that are arrays or their shapes.

    A loop of unknown length counts once. The dearer of two branches counts `rare_share(text)`
    times, where the text holds the names of its scopes.
    """
    lone = jax.sharding.SingleDeviceSharding(h100s()[0])

    def abstract(x):
        is_placed = isinstance(x.sharding, jax.NamedSharding)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if is_placed else lone)

    options = {
        "xla_gpu_cuda_data_dir": str(files("nvidia.cuda_nvcc") / "bin" / ".."),
        "xla_gpu_autotune_level": 0,  # Tuning needs a device, so every product goes to cuBLAS.
        "xla_gpu_enable_triton_gemm": False,
    }
    jax.clear_caches()
    start = time.process_time()
    lowered = jax.jit(function, **jit_options).lower(*jax.tree.map(abstract, arguments))
    compiled = lowered.compile(options)
    elapsed = time.process_time() - start
    counts = Program(compiled.as_text(), rare_share).count("ENTRY")
    counts.update(compile_seconds=elapsed, workspace=compiled.memory_analysis().temp_size_in_bytes)
    return counts


class Program:
    """Optimized HLO, read from its text."""

    def __init__(self, text, rare_share):
        self.rare_share = rare_share
        self.computations = {}
        for name, body in re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
            rows = re.findall(r"(%\S+) = (.+?) ([a-z-]+)\(([^)\n]*)\)(.*)", body)
            self.computations[name] = {
                row[0]: Instruction(*row[:3], re.findall(r"%[\w.-]+", row[3]), row[4])
                for row in rows
            }

    def count(self, name):
        scope, total = self.computations[name], Counter()
        for instruction in scope.values():
            opcode, attributes = instruction.opcode, instruction.attributes
            inner = [x for x in re.findall(r"%[\w.-]+", attributes) if x in self.computations]
            if opcode == "while":
                trips = re.search(r"known_trip_count\D+(\d+)", attributes)
                total += _times(int(trips[1]) if trips else 1, self.count(inner[-1]))
                total["waits"] += not trips
            elif opcode == "conditional":
                *cheap, dear = sorted(map(self.count, inner), key=lambda each: each["seconds"])
                share = self.rare_share(attributes)
                total += _times(share, dear) + Counter(waits=1)
                total += _times((1 - share) / len(cheap), sum(cheap, Counter()))
            elif opcode == "call":
                total += self.count(inner[0])
            elif NO_KERNEL.fullmatch(opcode):
                continue
            elif COLLECTIVE.fullmatch(opcode):
                sent = sum(_bytes(scope[operand].result) for operand in instruction.operands)
                total["traffic"] += max(sent, _bytes(instruction.result) - sent)
            else:
                body = self.computations[inner[0]] if opcode == "fusion" else None
                total += _kernel(instruction, scope, body)
        return total


def _kernel(instruction, scope, body):
    is_cublas = "cublas" in instruction.attributes
    written = _bytes(instruction.result, first_only=is_cublas)  # The second is scratch.
    if body is not None:
        moved = _fusion_bytes(body, written)
        products = [_product(each, body) for each in body.values() if each.opcode == "dot"]
    else:
        read = sum(_bytes(scope[operand].result) for operand in set(instruction.operands))
        moved = written + (written if instruction.opcode in SLICES else read)
        products = [_product(instruction, scope)] if is_cublas else []
    busy = max(moved / BYTES_A_SECOND, sum(flops / rate for flops, rate in products))
    flops = sum(flops for flops, _ in products)
    return Counter(kernels=1, bytes=moved, flops=flops, seconds=LAUNCH_SECONDS + busy)


def _fusion_bytes(body, written):
    """Slices are read, and updated, in part."""

    def bytes_read(source):
        wanted = 0
        for user in (each for each in body.values() if source.name in each.operands):
            if user.opcode in SLICES:
                wanted += _bytes(user.result)
            elif user.opcode == "bitcast":
                wanted += bytes_read(user) or math.inf
            elif (user.opcode, user.operands[0]) != ("dynamic-update-slice", source.name):
                wanted = math.inf
        return min(wanted, _bytes(source.result))

    updates = [each for each in body.values() if each.opcode == "dynamic-update-slice"]
    if sum(_bytes(update.result) for update in updates) == written:
        written = sum(_bytes(body[update.operands[1]].result) for update in updates)
    return written + sum(bytes_read(each) for each in body.values() if each.opcode == "parameter")


def _product(instruction, scope):
    """Its operations, and their rate."""
    bits, shape = _arrays(scope[instruction.operands[0]].result)[0]
    axes = re.search(r"lhs_contracting_dim\w+\W+?[\[{](.*?)[\]}]", instruction.attributes)[1]
    summed = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", axes))
    is_exact = "highest" in instruction.attributes.lower()
    kind = "16 bits" if bits <= 16 else "float32" if is_exact else "tf32"
    return 2 * summed * math.prod(_arrays(instruction.result)[0][1]), FLOPS_A_SECOND[kind]


def _arrays(result):
    """The bits an entry, and the shape, of each array in a type such as (f32[2,3], pred[])."""
    return [
        (int(bits or 8), np.fromstring(shape, int, sep=",").tolist())
        for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", result)
    ]


def _bytes(result, first_only=False):
    arrays = _arrays(result)[: 1 if first_only else None]
    return sum(bits // 8 * math.prod(shape) for bits, shape in arrays)


def _times(factor, counts):
    return Counter({name: factor * count for name, count in counts.items()})
