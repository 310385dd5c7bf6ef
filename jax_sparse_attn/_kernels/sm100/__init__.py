"""Blackwell kernels: TMA, tcgen05 and tensor memory."""
