"""The indexer's loss, its gradients or both, after the planning in gradients/.

Blackwell runs index_loss_sm100. Other GPUs run loss.py, with the products of index_loss_sm90 or the
portable ones. divergence.py has the arithmetic of them all.
"""
