"""Block-sparse attention for many queries a sequence.

plan_tiles, plan_buckets, plan_rounds and plan_slabs divide the pairs into steps and strays. In each
round, attend_strays writes the strays' partial results, and attend_tiles walks the steps, merges
those in and writes the output. Every family has both.
"""
