"""Triton's kernels. They compute in fp32, and index in 64 bits, since a micro-batch may have over 2**31 logits.

Sizes that change with each step are not specialized on, so that no step waits for the compiler.
"""
