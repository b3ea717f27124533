import json

import pytest

from tests.support.groups import write_timeouts_at_the_end
from tests.support.processes import Job
from tests.support.workspace import engine_json


@pytest.mark.integration
def test_every_group_of_deepspeed_waits_as_long_as_ours(workspace):
    deepspeed = engine_json(3)
    deepspeed["zero_optimization"]["zero_hpz_partition_size"] = 2
    flags, variables = workspace.flags(deepspeed=deepspeed, steps=1), {"FOLDER": workspace.folder}
    job = Job(workspace.folder, ["train", *flags], 4, variables=variables, prepare=write_timeouts_at_the_end)
    assert job.statuses() == [0] * 4, job.output
    for rank in range(4):
        sizes, seconds = zip(*json.loads((workspace.folder / f"timeouts-{rank}.json").read_text()), strict=True)
        assert set(seconds) == {30 * 24 * 3600}
        # The world, our two gloo groups and DeepSpeed's clone; hpZ's group; the late one.
        assert sizes.count(4) >= 4 and 2 in sizes and (3 in sizes) == (rank < 3)
