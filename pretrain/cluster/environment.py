"""The environment variables that are forwarded to ranks on other hosts."""

import os
import re
from pathlib import Path

from pretrain.errors import UserError
from pretrain.storage.text import read_text

_PREFIXES = tuple(
    """
    AWS_ AZURE_ CUBLAS_ CUDA_ DS_ FI_ FSSPEC_ GLOO_ GOOGLE_ HF_ MKL_ NCCL_ OMP_ PRETRAIN_ PYTHON PYTORCH_ RAYON_
    TOKENIZERS_ TORCH_ TRANSFORMERS_ UCX_ LD_LIBRARY_PATH XDG_CACHE_HOME SSL_CERT_ REQUESTS_CA_BUNDLE
    WANDB_ MLFLOW_ DATABRICKS_ HTTP_PROXY HTTPS_PROXY NO_PROXY
    """.split()
)
_HOST_SPECIFIC = {"CUDA_VISIBLE_DEVICES", "WANDB_SERVICE"}
_FILE = ".deepspeed_env"


def forwarded_variables() -> dict[str, str]:
    """The libraries' variables, overridden by `.deepspeed_env` in the home folder and then in the working folder."""
    variables = {k: v for k, v in os.environ.items() if k.upper().startswith(_PREFIXES) and k not in _HOST_SPECIFIC}
    for path in filter(Path.is_file, (Path.home() / _FILE, Path(_FILE))):
        for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
            if match := re.fullmatch(r"""(?:export +)?(\w+)=(["']?)(.*)\2""", line):
                variables[match[1]] = match[3]
            elif line and not line.startswith("#"):
                raise UserError(f"{path}, line {number} is not a variable.", "Write NAME=value.")
    return variables
