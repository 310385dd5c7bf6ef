"""The jnp specification of each operation, which also runs wherever no kernel does.

These modules take the internal form of the arguments and are not public API. To call them, pass
`implementation="reference"` to the public functions.
"""
