"""One `jax.distributed` job on loopback: two processes with two devices each."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.distributed_job import train


def test_two_processes_give_the_single_device_result():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        jobs = []
        for index in "01":
            job = subprocess.Popen(
                [sys.executable, "-m", "tests.distributed_job", address, "2", index],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                stdout=subprocess.PIPE,
                text=True,
            )
            jobs.append(stack.enter_context(job))
            stack.callback(job.kill)
        values, params = train(lambda array, *axes: array)
        outputs = [job.communicate(timeout=240)[0] for job in jobs]
        assert [job.returncode for job in jobs] == [0, 0]

    results = [json.loads(output.splitlines()[-1]) for output in outputs]
    for result in results:
        np.testing.assert_allclose(result["values"], values, rtol=1e-4)
    rows = np.concatenate([result["own rows"] for result in results], axis=1)
    np.testing.assert_allclose(rows.reshape(3, 8, 8), params, atol=2e-4)
