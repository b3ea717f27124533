"""GPUs as their makers describe them. None of these numbers was measured."""

from dataclasses import dataclass

ASSUMED_MFU = 0.35
GPUS_PER_HOST = 8
NETWORK_BYTES_PER_SECOND = 12.5e9
"""For each GPU, between hosts: 100 Gbit/s."""


@dataclass(frozen=True)
class Gpu:
    gigabytes: int
    half_teraflops: float
    """Dense matmuls in bf16 or fp16, summed in fp32."""
    fp32_teraflops: float
    link_gigabytes_per_second: float
    """To the host's other GPUs, in one direction."""
    has_bf16: bool = True


GPUS = {
    "b200": Gpu(180, 2250, 75, 900),
    "h200": Gpu(141, 989, 67, 450),
    "h100": Gpu(80, 989, 67, 450),
    "a100": Gpu(80, 312, 19.5, 300),
    "a100-40gb": Gpu(40, 312, 19.5, 300),
    "l40s": Gpu(48, 362, 91.6, 32),
    "l4": Gpu(24, 121, 30.3, 32),
    "a10": Gpu(24, 125, 31.2, 32),
    "rtx4090": Gpu(24, 165, 82.6, 32),
    "v100": Gpu(32, 125, 15.7, 150, has_bf16=False),
    "v100-16gb": Gpu(16, 125, 15.7, 150, has_bf16=False),
    "t4": Gpu(16, 65, 8.1, 16, has_bf16=False),
}
