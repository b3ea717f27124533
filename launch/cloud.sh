#!/usr/bin/env bash
# The start command for a platform that runs it once on each node, with pretrain in the image:
#     launch/cloud.sh --config run.yaml --init_method tcp://HOST:PORT --rank NODE --world_size NODES
set -euo pipefail

if [[ " $* " != *" --init_method"* ]]; then
    echo "$0: the platform passed no --init_method. On one machine, use \`pretrain launch\`." >&2
    exit 2
fi
exec pretrain "$@"
