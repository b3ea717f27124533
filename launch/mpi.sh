#!/usr/bin/env bash
# Open MPI, a rank for each slot:  launch/mpi.sh hosts --config run.yaml
set -euo pipefail

hostfile="${1:?usage: $0 HOSTFILE [FLAG]...}"
shift
first_host="$(awk '$1 !~ /^#/ && NF { print $1; exit }' "$hostfile")"
export MASTER_ADDR="${MASTER_ADDR:-$first_host}"

carried=()
for name in $(compgen -e); do
    case "$name" in
    MASTER_* | AWS_* | FSSPEC_* | GLOO_* | HF_* | NCCL_* | OMP_* | PYTHON* | LD_LIBRARY_PATH) carried+=(-x "$name") ;;
    esac
done
exec mpirun --hostfile "$hostfile" --bind-to none "${carried[@]}" "$(command -v pretrain)" "$@"
