"""`select_blocks`: score_blocks sweeps the keys, and choose_blocks merges its splits and sorts.

Blackwell runs score_blocks_sm100, Hopper score_blocks_sm90, and other GPUs the portable one.

A sequence with at most 16 rows is bound by memory. On every GPU, score_decode_portable then writes
each block's rank, and choose/ takes a row's best.
"""
