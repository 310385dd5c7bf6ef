"""The indexer's loss or its gradients, after the planning in gradients/. loss.py is the kernel.

Hopper gives it the products of index_loss_sm90. Every other GPU, Blackwell included, gives it the
portable ones.
"""
