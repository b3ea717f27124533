"""Train a model, or resume its run."""

import os
from collections.abc import Sequence

from jsonargparse import ArgumentParser

from pretrain import api
from pretrain.cluster.cloud import read_cloud_start
from pretrain.config.parsing import experiment_parser, parse
from pretrain.errors import INTERRUPTED


def parser() -> ArgumentParser:
    return experiment_parser("pretrain train", __doc__)


def run(arguments: Sequence[str]) -> int:
    cloud = read_cloud_start(arguments)
    experiment, _ = parse(parser(), cloud.arguments if cloud else arguments)
    import torch  # here, so that --help stays fast

    from pretrain.cluster.launching import launch_node
    from pretrain.distributed.placement import Placement, is_without_local_rank, node_placement

    if cloud:
        if cloud.ignored:
            print(f"Ignoring the platform's flags: {' '.join(cloud.ignored)}", flush=True)
        node = Placement(cloud.node, cloud.nodes, address=cloud.address, port=cloud.port)
        return launch_node(["train"], experiment, node, cloud.ranks_per_node)
    if is_without_local_rank(os.environ):
        node = node_placement(os.environ)
        has_several_gpus = experiment.device != "cpu" and torch.cuda.device_count() > 1
        if has_several_gpus or node.size != int(os.environ["WORLD_SIZE"]):
            return launch_node(["train"], experiment, node, None)
    return 0 if api.train(experiment).finished else INTERRUPTED
