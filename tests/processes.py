"""Starting several processes on this machine's loopback address."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

from tiny import (
    ROOT,
)

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start(*command, **variables):
    command, environment = [sys.executable, *map(str, command)], ENVIRONMENT | variables
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


@contextmanager
def two_running(*command):
    """Without torchrun, which would end one when the other fails."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    processes = [start(*command, RANK=str(rank), **place) for rank in (0, 1)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def torchrun(nodes, each, *command):
    flags = ["-m", "torch.distributed.run", "--nnodes", nodes, "--nproc-per-node", each]
    flags += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    processes = [start(*flags, "--node-rank", node, *command) for node in range(nodes)]
    try:
        outputs = [process.communicate(timeout=280) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * nodes, outputs[0][1][-9000:]
    return outputs[0][0]
