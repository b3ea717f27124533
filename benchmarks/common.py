"""Helpers that several benchmarks use."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TOKENIZER = "google-bert/bert-base-uncased"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


def books() -> Path:
    return Path(os.environ.get("PRETRAIN_SHARED", "../shared")) / "data" / "en_books"


def in_fresh_process(module: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Run a worker, whose last line is JSON. A new process keeps its caches and memory from the next measurement."""
    done = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def describe_machine() -> str:
    import torch
    import transformers

    from pretrain.engine.hardware import fastest_dtype

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if device.type == "cuda" else cpu
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{name}; fastest precision {fastest_dtype(device)}; {versions}"
