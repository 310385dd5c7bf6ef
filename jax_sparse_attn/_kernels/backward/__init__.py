"""The gradients of block-sparse attention, after the planning in gradients/.

Hopper runs attend_backward_sm90. Every other GPU, Blackwell included, runs the portable kernel.
"""
