#!/usr/bin/env bash
# DeepSpeed's own runner, over pdsh:  launch/pdsh.sh hosts run.yaml
# pdsh passes arguments through a shell, so this takes a file and no flags. Do not interrupt it on hosts that you
# share: the runner then kills every DeepSpeed job there. `pretrain launch` has neither problem.
# Put variables that the ranks need, such as AWS_* and WANDB_*, in .deepspeed_env, without blank lines or comments.
set -euo pipefail

if [[ $# -ne 2 || ! -f $1 || "$PWD$2" =~ [^[:alnum:]_./+-] ]]; then
    echo "usage: $0 HOSTFILE EXPERIMENT, with no spaces or quotes in its path or the working folder's" >&2
    exit 2
fi
exec deepspeed --hostfile "$1" --module pretrain --config "$2"
