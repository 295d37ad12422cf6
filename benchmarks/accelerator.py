"""All the checks and timings for a GPU or TPU, on the device that JAX picks, in ten minutes."""

import argparse
import os
import subprocess
import sys
import time

# Each stage is a process of its own, which gives back the device's memory when it ends.
ENVIRONMENT = {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | os.environ


def stages(widths):
    """Each is a module with its arguments, and its share of the ten minutes, in seconds."""
    return [
        (["pytest", "-q", "-n0", "tests/test_device.py"], 120),
        (["benchmarks.steps.speed", "speed", "--rounds", "3", "--widths", *widths], 240),
        (["benchmarks.losses.interfaces", "large", "--rows", "10000"], 170),
        (["dro_optax.demo"], 60),
    ]


def run(command, limit):
    print(f"\n$ python -m {' '.join(command)}", flush=True)
    start = time.perf_counter()
    try:
        code = subprocess.call([sys.executable, "-m", *command], env=ENVIRONMENT, timeout=limit)
    except subprocess.TimeoutExpired:
        code = None
    outcome = {0: "Done", None: "CUT OFF"}.get(code, "FAILED")
    print(f"{outcome} after {time.perf_counter() - start:.0f} s", flush=True)
    return code == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", nargs="+", default=["768", "2048", "4096"])
    outcomes = [run(*stage) for stage in stages(parser.parse_args().widths)]
    sys.exit(not all(outcomes))
