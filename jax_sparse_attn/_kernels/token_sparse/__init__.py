"""Token-sparse attention, on Hopper and Blackwell. Elsewhere the reference runs.

attend_tokens is the forward pass. The backward pass is token_slopes, token_queries and token_keys
in turn. token_teacher gives `token_indexer_loss` its teacher, on every GPU.
"""
