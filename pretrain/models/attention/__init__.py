"""Attention kernels for packed rows, and choosing one."""
