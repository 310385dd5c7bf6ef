"""Block selection by a plain sort. Small integers make scores exact and ties common."""

import numpy as np

import jax_sparse_attn as jsa
from support import oracle
from support.cases import make_case


def index_case(heads=3, seed=0, **sizes):
    case = make_case(**sizes | {"kv_heads": 1, "group": heads, "filler": None, "seed": seed})
    rng = np.random.default_rng(seed)
    query, key = (rng.integers(-3, 4, x.shape).astype(x.dtype) for x in (case.query, case.key))
    return case.replace(query=query, key=key, value=key)


def expected(case, top_k, local_blocks=1, initial_blocks=0):
    """The lists and their scores."""
    lists, size = np.full((*case.query.shape[:3], top_k), -1, np.int32), case.block_size
    listed = np.full(lists.shape, -np.inf)
    for b, queries, keys, positions in oracle.sequences(case):
        count, key = keys.stop - keys.start, case.key[b, keys, 0].astype(np.float64)
        exists = np.ones(count, bool) if case.missing is None else ~case.missing[b, keys]
        firsts = np.arange(0, count, size)
        for t, position in zip(range(queries.start, queries.stop), positions.tolist(), strict=True):
            seen = exists & (
                np.arange(count) <= (position if case.options.get("is_causal") else count)
            )
            with np.errstate(invalid="ignore"):
                products = np.where(seen, case.query[b, t].astype(np.float64) @ key.T, np.nan)
            blocks, own = np.unique(np.flatnonzero(seen) // size).tolist(), position // size
            for head, scores in enumerate(np.fmax.reduceat(products, firsts, 1) if count else ()):
                rank = {j: (2, 0) if np.isnan(scores[j]) else (1, -scores[j]) for j in blocks}
                rank |= {
                    j: (0, 0) for j in blocks if j < initial_blocks or 0 <= own - j < local_blocks
                }
                chosen = sorted(sorted(blocks, key=rank.get)[:top_k])
                lists[b, t, head, : len(chosen)] = chosen
                listed[b, t, head, : len(chosen)] = [
                    scores[j] if rank[j][0] else np.inf for j in chosen
                ]
    return lists, listed


def check_selection(backend, case, key=None, config=None, page_table=None, query=None, **counts):
    """Odd values of `top_k` ask for the scores too."""
    scored, want = counts["top_k"] % 2 == 1, expected(case, **counts)
    got = jsa.select_blocks(
        case.query if query is None else query,
        case.key if key is None else key,
        page_table=page_table,
        return_scores=scored,
        **counts | case.api_options() | backend.options(**config or {}),
    )
    if scored:
        got, scores = got
        np.testing.assert_array_equal(scores, np.float32(want[1]), strict=True)
    np.testing.assert_array_equal(got, want[0], strict=True)
