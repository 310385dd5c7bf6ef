"""What the launchers of gradient kernels share."""
