"""Reading keys and values: flat or paged, in any format.

Only formats.py knows what a format's bits mean. A new format is a class there, its name in
catalog.py, and its jnp twin in reference/formats.py.
"""
