"""Kernels for any GPU from sm_80 on: cp.async and mma.sync."""
