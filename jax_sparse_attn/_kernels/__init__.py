"""The CuTe DSL kernels and their build.

At run time only `catalog`, `variant` and the `params` modules are imported, and they need no DSL.
The build imports this folder as a top-level package, without JAX, so all imports in it are
relative.
"""
