"""What every layer may use: argument checks, `Config`, and JAX's settings."""
