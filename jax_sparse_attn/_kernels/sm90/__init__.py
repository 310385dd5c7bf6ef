"""Hopper kernels: TMA and wgmma."""
