"""The host's worst-case sizing, which is all that keeps the kernels inside the workspace."""

import numpy as np
import pytest

from jax_sparse_attn._cuda.gradients.pair_schedule import PairCosts, make_pair_schedule
from jax_sparse_attn._cuda.prefill_schedule import ZEROED_TABLES, make_schedule
from jax_sparse_attn._cuda.problem import Problem
from jax_sparse_attn._kernels.params import reciprocal
from jax_sparse_attn._kernels.variant import FAMILIES
from support.cases import log_uniform


def random_schedule(seed):
    rng = np.random.default_rng(seed)
    problem = Problem(
        batch=log_uniform(rng, 40),
        queries=log_uniform(rng, 200_000),
        keys=log_uniform(rng, 2**12) * log_uniform(rng, 2**10),
        kv_heads=log_uniform(rng, 8),
        group=log_uniform(rng, 64),
        head_dim=int(rng.choice([64, 128])),
        top_k=log_uniform(rng, 128),
        block_size=int(rng.choice([64, 128])),
        partial_bytes=int(rng.choice([2, 4])),
        tiling=FAMILIES[seed % len(FAMILIES)].tiling,
    )
    budget = log_uniform(rng, 2**14) * (2 << 20)
    return make_schedule(problem, budget), budget, rng


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_any_lists_fit(first_seed):
    seen_rounds = 0
    for seed in range(first_seed, first_seed + 500):
        schedule, budget, rng = random_schedule(seed)
        problem, l2_groups, most = (
            schedule.problem,
            schedule.chunk_l2_groups,
            schedule.l2_group_gathered_tiles,
        )
        assert schedule.offsets()["end"] <= budget
        assert schedule.head_tiles * problem.tile_tokens >= problem.queries
        assert schedule.offsets()["partials"] < 2**31
        assert l2_groups * most * problem.tiling.rows < 2**31
        assert tuple(schedule.offsets())[: len(ZEROED_TABLES)] == ZEROED_TABLES
        rounds = schedule.rounds(l2_groups)
        assert rounds <= l2_groups
        seen_rounds += rounds > 1

        # What plan_rounds does, for the fullest L2 groups and for uneven ones.
        for gathered_tiles in (
            np.full(l2_groups, most),
            rng.choice([0, most // 3, most], l2_groups),
        ):
            ends = gathered_tiles.cumsum()
            index = np.minimum((ends - gathered_tiles) // schedule.round_gathered_tiles, rounds - 1)
            assert np.diff(index, prepend=0).max() <= 1
            assert np.bincount(index, gathered_tiles).max() <= schedule.capacity
    assert seen_rounds > 10


def test_reciprocals_divide_exactly():
    rng, last = np.random.default_rng(0), 2**31 - 1
    for divisor in (1, 2, 3, 7, 2**30 + 1, last, *(log_uniform(rng, last) for _ in range(1000))):
        assert reciprocal(divisor) < 2**63
        multiple = last // divisor * divisor
        for x in (0, divisor - 1, divisor, multiple - 1, multiple, last):
            assert 4 * x * reciprocal(divisor) >> 64 == x // divisor  # as `ptx.divide_by` does


def test_l2_group_gathered_tiles_bounds_the_thinnest_packing():
    for seed in range(300):
        schedule, _, rng = random_schedule(seed)
        problem = schedule.problem
        if schedule.has_strays:
            tokens = min(problem.queries, schedule.l2_group_tiles * problem.tile_tokens)
            pairs = tokens * min(problem.top_k, schedule.buckets)
            sizes = rng.multinomial(pairs, np.full(schedule.buckets, 1 / schedule.buckets))
            assert (-(-sizes // problem.consumer_tokens)).sum() <= schedule.l2_group_gathered_tiles


@pytest.mark.parametrize("deterministic", [False, True])
def test_pair_schedules_fit_and_index_with_32_bits(deterministic):
    for seed in range(500):
        forward, budget, _ = random_schedule(seed)
        problem, budget = forward.problem, budget + (8 << 20)
        pair_bytes = 4 * problem.group * problem.head_dim
        costs = PairCosts(pair_bytes, 2 * pair_bytes, (8, 64), key_bytes=8 * problem.head_dim)
        schedule = make_pair_schedule(problem, costs, deterministic, budget)
        offsets = schedule.offsets()
        assert offsets["end"] + schedule.spare_rows * costs.key_bytes <= budget
        assert schedule.spare_rows < 2**30
        assert np.diff(list(offsets.values()))[:7].max() // 4 < 2**31
        assert 8 * schedule.chunk_slots * problem.group < 2**31
        assert schedule.chunk_slots * schedule.parts * problem.group < 2**31
        assert schedule.chunk_l2_groups == 1 or not deterministic
