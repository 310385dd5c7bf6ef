"""`select_blocks`: score_blocks sweeps the keys, and choose_blocks merges its splits and sorts.

Blackwell runs score_blocks_sm100, Hopper score_blocks_sm90, and other GPUs the portable one.
"""
