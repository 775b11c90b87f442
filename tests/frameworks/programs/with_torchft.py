"""torchft's group, which is made anew for each quorum, in this process or in a child."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from common import FOLDER, VARIANT, report
from torchft import process_group

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, numbers = dist.get_rank(), []
    kind = process_group.ProcessGroupBabyGloo if VARIANT == "child" else process_group.ProcessGroupGloo
    group = kind(timeout=timedelta(seconds=100))
    for quorum in range(2):
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}/quorum{quorum}"
        group.configure(address, f"replica{rank}", rank, 2, quorum, 1, 1, [0, 1])
        numbers.append(torch.arange(5.0) * (rank + quorum + 1))
        group.allreduce([numbers[-1]], dist.AllreduceOptions()).wait()
    if VARIANT == "child":
        with open(f"/proc/{group._p.pid}/maps") as maps:
            (FOLDER / "child's maps").write_text(maps.read())
    report(numbers, group=None if VARIANT == "child" else group.parent)
    group.shutdown()
