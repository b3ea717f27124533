"""Train a model, or resume its run."""

import os
from collections.abc import Sequence

from jsonargparse import ArgumentParser

from pretrain import api
from pretrain.cluster.cloud import is_cloud_start, read_cloud_start
from pretrain.config.parsing import experiment_parser, parse
from pretrain.errors import INTERRUPTED


def parser() -> ArgumentParser:
    return experiment_parser("pretrain train", __doc__)


def run(arguments: Sequence[str]) -> int:
    if is_cloud_start(arguments):
        return _start_this_node(arguments)
    experiment, _ = parse(parser(), arguments)
    import torch  # which --help must not load

    from pretrain.cluster.launching import launch_node
    from pretrain.distributed.placement import is_without_local_rank, node_placement

    if is_without_local_rank(os.environ):
        node = node_placement(os.environ)
        has_several_gpus = experiment.device != "cpu" and torch.cuda.device_count() > 1
        if has_several_gpus or node.size != int(os.environ["WORLD_SIZE"]):
            return launch_node(["train"], experiment, node, None)
    return 0 if api.train(experiment).finished else INTERRUPTED


def _start_this_node(arguments: Sequence[str]) -> int:
    start = read_cloud_start(arguments)
    experiment, _ = parse(parser(), start.arguments)
    if start.ignored:
        print(f"Ignoring the platform's flags: {' '.join(start.ignored)}", flush=True)
    from pretrain.cluster.launching import launch_node
    from pretrain.distributed.placement import Placement

    node = Placement(start.node, start.nodes, address=start.address, port=start.port)
    return launch_node(["train"], experiment, node, start.ranks_per_node)
