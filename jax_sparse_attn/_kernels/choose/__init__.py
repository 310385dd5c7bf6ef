"""An exact top-k of rows of ranks in global memory, for both selectors and every family.

With few long rows, GPUs that have clusters run choose_in_parts instead of choose_best.
"""
