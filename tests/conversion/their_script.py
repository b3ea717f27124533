"""Someone else's training script: plain DeepSpeed, which saves with `save_checkpoint` and gathers its own weights."""

import argparse
import os
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param

from tests.conversion.producers import IDS, small_bert

CASES = [(stage, precision) for stage in range(4) for precision in ("fp32", "bf16")] + [(1, "bf16-fp32-gradients")]


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = small_bert(hidden_size=6, intermediate_size=7, vocab_size=97)  # sizes that two ranks must pad
        self.network.bert.embeddings.position_embeddings.weight.requires_grad_(False)
        self.network.bert.encoder.layer[0].intermediate.dense.bias.requires_grad_(False)
        self.temperature = torch.nn.Parameter(torch.ones(1))

    def forward(self, ids):
        return self.network(ids, labels=ids, next_sentence_label=ids[:, 0] % 2).loss * self.temperature[0]


def train(stage, precision, folder):
    model = Wrapper()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == axes], "weight_decay": 0.1 * axes} for axes in (2, 1)]
    zero = {
        "stage": stage,
        "reduce_bucket_size": 1000,
        "allgather_bucket_size": 1000,
        "round_robin_gradients": (stage, precision) == (2, "fp32"),
    }
    zero |= {"stage3_param_persistence_threshold": 10, "sub_group_size": 300}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "bf16": {"enabled": precision != "fp32"}}
    config |= {"data_types": {"grad_accum_dtype": "fp32"}} if precision.endswith("gradients") else {}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config)
    engine.backward(engine(IDS + engine.global_rank))
    engine.step()
    engine.save_checkpoint(folder, client_state={"args": argparse.Namespace(output=folder)})
    weights = {}
    for name, parameter in model.network.named_parameters(remove_duplicate=False):
        has_master = stage and precision != "fp32" and parameter.requires_grad
        master = safe_get_full_fp32_param(parameter) if has_master else None
        with deepspeed.zero.GatheredParameters(parameter, enabled=stage == 3):
            weights[name] = (parameter if master is None else master).detach().float().clone()
    if engine.global_rank == 0:
        torch.save(weights, f"{folder}.pt")
    engine.destroy()


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # else it is compiled
    for stage, precision in CASES:
        train(stage, precision, Path(os.environ["OUTPUT"], f"{stage}-{precision}"))
    torch.distributed.destroy_process_group()
    sys.exit()
