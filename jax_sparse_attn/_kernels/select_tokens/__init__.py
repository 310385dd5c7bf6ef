"""`select_tokens`: score_tokens writes each key's rank, and choose/ takes a row's best.

Blackwell runs score_tokens_sm100, Hopper score_tokens_sm90, and other GPUs the portable one.
"""
