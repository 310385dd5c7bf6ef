"""The student of `token_indexer_loss`: the index scores of listed tokens, and their gradients.

L2 bounds both, by its gathers and its additions, so the portable kernels serve every GPU. The
teacher is token_sparse/teacher.py.
"""
