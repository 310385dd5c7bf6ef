"""Token-sparse attention.

attend_tokens is the forward pass, on Hopper and Blackwell. The backward pass is token_slopes,
token_queries and token_keys in turn, on Hopper only. Elsewhere the reference runs.
"""
