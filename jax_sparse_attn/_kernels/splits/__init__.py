"""Cut tiles of tokens into splits of their keys, in proportion to the keys that they really see.

plan_splits serves every family. Where all tiles are alike the host chooses, and it does not run.
"""
