"""Jobs of three ranks in which rank 1 misbehaves, all run at once and without a launcher that would clean up.

Prints each job's exit codes and output as JSON.
"""

import ctypes
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.common.launching import reserved_port
from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.ranks.activity import activity
from tests.helpers.models import tiny_model, tiny_tokenizer

TIMEOUT = 8


def fail():
    raise OSError("the disk is on fire")


FAULTS = {
    "raises": fail,
    "raises in a fork": fail,
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stalls": lambda: time.sleep(600),
    "interrupted": lambda: os.kill(os.getpid(), signal.SIGINT),
}


def job(name, rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", rank=rank, world_size=3)
    model, handlers = tiny_model(), [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGALRM)]
    with RolloutSampler(
        model, tiny_tokenizer(), RolloutConfig(decoder="transformers", stall_timeout=TIMEOUT)
    ) as sampler:
        assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGALRM)]
        sampler.sync_weights()  # which compares the decoder with the policy
        if rank == 1 and name in FAULTS:
            model.register_forward_pre_hook(lambda *_: FAULTS[name]())
        if rank == 1 and name == "slow":
            model.register_forward_pre_hook(lambda *_: time.sleep(1))
        sampler.generate([[5, 6]], Sampling(max_tokens=TIMEOUT + 3, ignore_eos=True))
        if rank == 1 and name == "slow":
            ctypes.PyDLL(None).sleep(TIMEOUT + 3)  # a reward function that holds the GIL
        with activity.during("sync", collective=True, timeout=TIMEOUT):
            if name == "stalls in a collective":
                if rank != 1:
                    activity.tick()
                time.sleep(600)
            if name in FAULTS:
                time.sleep(600)  # as NCCL would: gloo notices a lost peer by itself
            dist.barrier()
    if rank == 2:
        time.sleep(2)  # the others have left by now, which is no failure
    dist.destroy_process_group()


def in_a_fork(*args):
    """As `notebook_launcher` starts a rank."""
    try:
        torch.multiprocessing.start_processes(lambda _: job(*args), start_method="fork")
    except torch.multiprocessing.ProcessRaisedException:
        sys.exit(1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with RolloutSampler(tiny_model(), tiny_tokenizer(), RolloutConfig(decoder="transformers")) as first:
        first.generate([[5]], Sampling(max_tokens=2))  # so that the ranks share its imports
    folder, children, ports = Path(tempfile.mkdtemp()), {}, ExitStack()
    names = [*FAULTS, "stalls in a collective", "slow", "forked"]
    results = {name: {"codes": [None] * 3, "output": [""] * 3} for name in names}
    for name in results:
        port = ports.enter_context(reserved_port())
        for rank in range(3):
            if pid := os.fork():
                children[pid] = name, rank
            else:
                os.dup2(os.open(folder / f"{name}{rank}", os.O_WRONLY | os.O_CREAT), 2)
                signal.alarm(150)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                (in_a_fork if "fork" in name else job)(name, rank, port)
                sys.exit()
    while children:
        pid, status = os.wait()
        name, rank = children.pop(pid)
        results[name]["codes"][rank] = os.waitstatus_to_exitcode(status)
        results[name]["output"][rank] = (folder / f"{name}{rank}").read_text()
    print(json.dumps(results))
