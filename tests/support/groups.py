"""Reading the timeouts of a rank's process groups."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

from pretrain.engine.engine import Engine


def write_timeouts_at_the_end():
    """Into FOLDER, as the size and the seconds of each group, after DeepSpeed has been made to add a late one."""
    real = Engine.close

    def close(engine):
        import deepspeed.comm

        deepspeed.comm.new_group([0, 1, 2])
        timeouts = [
            (group.size(), group._get_backend(torch.device("cpu")).options._timeout.total_seconds())
            for group in dist.distributed_c10d._world.pg_map
        ]
        Path(os.environ["FOLDER"], f"timeouts-{dist.get_rank()}.json").write_text(json.dumps(timeouts))
        real(engine)

    Engine.close = close
