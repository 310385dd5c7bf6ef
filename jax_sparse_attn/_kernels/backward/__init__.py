"""The gradients of block-sparse attention, after the planning in gradients/.

Blackwell runs attend_backward_sm100, Hopper attend_backward_sm90, and other GPUs the portable one.
"""
