"""`select_blocks`: score_blocks sweeps the keys, and choose_blocks merges its splits and sorts.

Hopper runs score_blocks_sm90. Every other GPU, Blackwell included, runs the portable kernel.
"""
