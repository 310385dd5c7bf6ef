"""JAX primitives: abstract evaluation, batching, gradients, and a lowering per platform."""
