"""The implementations that run beside ours. Each raises ImportError if it is not installed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_sparse_attn as jsa
from workloads import Workload


class Contender(NamedTuple):
    call: Callable[[], Any]  # the timed part
    output: Callable[[Any], jax.Array] | None  # from `call`'s result; None if the job differs


def dense(workload: Workload, operands: Sequence[jax.Array]) -> Contender:
    """Causal attention over all keys; with cuDNN on a GPU."""
    backend: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=backend)
    timed = workload.timed(lambda query, key, value, _: attend(query, key, value))
    return Contender(functools.partial(timed, *operands), None)


def reference(workload: Workload, operands: Sequence[jax.Array]) -> Contender:
    attend = functools.partial(
        jsa.block_sparse_attention,
        block_size=workload.block_size,
        is_causal=True,
        implementation="reference",
    )
    return Contender(functools.partial(workload.timed(attend), *operands), lambda result: result)


class _Pending:
    """A PyTorch result that `jax.block_until_ready` can wait for."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def block_until_ready(self) -> "_Pending":
        import torch

        torch.cuda.synchronize()
        return self

    def to_jax(self) -> jax.Array:
        return jnp.from_dlpack(self.block_until_ready().tensor.contiguous())


def _to_torch(operands: Sequence[jax.Array]) -> list[Any]:
    import torch

    if len(operands) > 4:
        raise ValueError("the PyTorch peers are timed forward only")
    return [torch.from_dlpack(array.block_until_ready()) for array in operands]


def fla(workload: Workload, operands: Sequence[jax.Array]) -> Contender:
    """The selected branch of fla-core's native sparse attention."""
    from fla.ops.nsa import parallel_nsa

    query, key, value, indices = _to_torch(operands)
    options = {"block_counts": workload.top_k, "block_size": workload.block_size}
    return Contender(
        lambda: _Pending(parallel_nsa(query, key, value, block_indices=indices, **options)),
        _Pending.to_jax,
    )


def flex(workload: Workload, operands: Sequence[jax.Array]) -> Contender:
    """PyTorch's flex_attention with a group's heads folded into rows. Its mask is not timed."""
    import torch
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    query, key, value, indices = _to_torch(operands)
    batch, tokens, heads, head_dim = query.shape
    group, block = heads // workload.kv_heads, workload.block_size
    blocks, tile = -(-tokens // block), max(1, 128 // group)
    if 128 % group or tokens % 128:
        raise ValueError("it needs G to divide 128, and 128 to divide the tokens")
    lists = torch.where((indices >= 0) & (indices < blocks), indices, blocks).transpose(1, 2).long()
    chosen = torch.zeros((*lists.shape[:3], blocks + 1), dtype=torch.bool, device=query.device)
    chosen = chosen.scatter_(3, lists, True)[..., :blocks].contiguous()

    def attends(b: Any, h: Any, row: Any, column: Any) -> Any:
        return chosen[b, h, row // group, column // block] & (column <= row // group)

    union = chosen.unflatten(2, (-1, tile)).any(3).int()
    order = union.argsort(dim=-1, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(
        union.sum(-1).int(), order, BLOCK_SIZE=(128, block), mask_mod=attends
    )
    rows = query.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3).contiguous()
    attend = torch.compile(flex_attention, dynamic=False)

    def unfold(result: _Pending) -> jax.Array:
        output = result.to_jax().reshape(batch, -1, tokens, group, head_dim)
        return output.swapaxes(1, 2).reshape(operands[0].shape)

    return Contender(
        lambda: _Pending(attend(rows, key.transpose(1, 2), value.transpose(1, 2), block_mask=mask)),
        unfold,
    )


PEERS = {peer.__name__: peer for peer in (dense, reference, fla, flex)}
