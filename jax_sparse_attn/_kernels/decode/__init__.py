"""Block-sparse attention for at most 8 queries a sequence, on average.

It is bound by memory, so the portable attend_decode serves every GPU. If that has split the lists,
merge_splits follows.
"""
