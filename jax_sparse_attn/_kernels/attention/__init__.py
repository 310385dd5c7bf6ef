"""What the attention kernels share: the softmax, masks, and each family's two products."""
