#!/usr/bin/env bash
# Open MPI, a rank for each slot:  launch/mpi.sh hosts --config run.yaml
set -euo pipefail

hostfile="${1:?usage: $0 HOSTFILE [FLAG]...}"
shift
first_host="$(awk '$1 !~ /^#/ && NF { print $1; exit }' "$hostfile")"
export MASTER_ADDR="${MASTER_ADDR:-$first_host}"

forwarded=()
for name in $(compgen -e); do
    case "${name^^}" in
    CUDA_VISIBLE_DEVICES | WANDB_SERVICE) ;; # these describe one host
    MASTER_* | AWS_* | AZURE_* | CUBLAS_* | CUDA_* | DS_* | FI_* | FSSPEC_* | GLOO_* | GOOGLE_* | HF_* | MKL_* | \
        NCCL_* | OMP_* | PRETRAIN_* | PYTHON* | PYTORCH_* | RAYON_* | TOKENIZERS_* | TORCH_* | TRANSFORMERS_* | UCX_* | \
        LD_LIBRARY_PATH | XDG_CACHE_HOME | SSL_CERT_* | REQUESTS_CA_BUNDLE | WANDB_* | MLFLOW_* | DATABRICKS_* | \
        HTTP_PROXY | HTTPS_PROXY | NO_PROXY) forwarded+=(-x "$name") ;;
    esac
done
exec mpirun --hostfile "$hostfile" --bind-to none "${forwarded[@]}" "$(command -v pretrain)" "$@"
