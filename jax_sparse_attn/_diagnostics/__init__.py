"""What `python -m jax_sparse_attn` runs: the self-check, its report, and the kernel listing."""
