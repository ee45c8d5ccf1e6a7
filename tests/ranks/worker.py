"""What each of two ranks runs: `worker FOLDER MODULE.CHECK[@CONFIG]...`. See `launch.py`.

A check gets a folder that both ranks share. There each leaves its output, and then a file that says how it ended.
"""

import faulthandler
import importlib
import os
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

from tests.helpers.heap import collect_seldom, collecting_only_new_objects

RANK = int(os.environ.get("RANK", "0"))
CARDS = int(os.environ.get("RANKS_CARDS", "0"))
_WAIT_SECONDS = 20  # for the other rank, after a failure. If it takes longer it is stuck in a collective.


def share_one_card():
    """NCCL refuses two ranks on one card, unless each seems to be on a machine of its own."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"rank{RANK}")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_NVLS_ENABLE="0")


def settings_of(config):
    """The variables that `accelerate launch` would set. With them, one launch can stand in for several."""
    from accelerate.commands import launch

    from benchmarks.common.launching import launch_options

    found, options = {}, [*launch_options(config, 2, port=1), "nothing.py"]  # nothing is started
    with mock.patch.object(launch, "_run_torchrun", side_effect=lambda _: found.update(os.environ)):
        launch.launch_command(launch.launch_command_parser().parse_args(options))
    return found


def run(name, folder):
    path, _, config = name.partition("@")
    module, _, check = path.rpartition(".")
    check = getattr(importlib.import_module(module), check)
    settings = settings_of(config) if config else {}
    with mock.patch.dict(os.environ, settings), collecting_only_new_objects(thaw=CARDS > 0):
        check(*[folder][: check.__code__.co_argcount])


def main(root, *names):
    if not CARDS:
        collect_seldom()
    if CARDS == 1:
        share_one_card()
    import torch.distributed as dist

    from benchmarks.common.launching import join_ranks

    join_ranks()
    for name in names:
        (folder := Path(root, name)).mkdir(exist_ok=True)
        with open(folder / f"{RANK}.log", "w") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        faulthandler.dump_traceback_later(float(os.environ["RANKS_TIMEOUT"]), exit=True)
        began, ending = time.monotonic(), "passed"
        try:
            run(name, folder)
        except BaseException:  # pytest's own are no `Exception`
            traceback.print_exc()
            ending = "failed"
        print(f"{ending} after {time.monotonic() - began:.1f} s", flush=True)
        (folder / f"{RANK}.{ending}").touch()
        if ending == "failed":
            faulthandler.dump_traceback_later(_WAIT_SECONDS, exit=True)
        while not any((folder / f"{1 - RANK}.{one}").exists() for one in ("passed", "failed")):
            time.sleep(0.02)
        if any(folder.glob("*.failed")):
            dist.barrier()  # or the next check would be blamed for a rank that has gone


if __name__ == "__main__":
    main(*sys.argv[1:])
