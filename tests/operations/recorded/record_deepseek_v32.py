"""Record deepseek_v32.npz from a small, randomly initialized layer of transformers' DeepSeek-V3.2.

It needs torch and transformers, which the tests do not. The file is from transformers 5.27.1. That
library has no loss for the indexer, so this one takes it from the layer's own weights and scores.
"""

import inspect
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import DeepseekV32Config, DeepseekV32Model
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

TOKENS, TOP_K = 48, 12
YARN = {
    "factor": 40.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
CONFIG = DeepseekV32Config(
    vocab_size=1000, hidden_size=64, intermediate_size=8, num_hidden_layers=1,
    num_attention_heads=3, num_key_value_heads=3, q_lora_rank=32, kv_lora_rank=512,
    qk_nope_head_dim=16, qk_rope_head_dim=64, v_head_dim=8, initializer_range=0.15,
    index_n_heads=8, index_head_dim=128, index_topk=TOP_K, max_position_embeddings=163840,
    rope_parameters={"rope_type": "yarn", "rope_theta": 10000.0, **YARN},
    attn_implementation="eager",
)  # fmt: skip


class IndexProducts(torch.overrides.TorchFunctionMode):
    """Keeps the operands and results of the indexer's products. The first's become bfloat16's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.matmul:
            return function(*args, **kwargs or {})
        if not self.calls:
            args = [x.bfloat16().float() for x in args]
        self.calls.append((*args, function(*args)))
        return self.calls[-1][-1]


def run_layer(model):
    layer, seen, products = model.layers[0].self_attn, {}, IndexProducts()
    attend, expand = modeling.eager_attention_forward, layer.expand_kv

    def index(**arguments):
        with products:  # unwrapped, since the layer turns its gradients off
            seen["lists"] = inspect.unwrap(type(layer.indexer).forward)(layer.indexer, **arguments)
        return seen["lists"]

    def expand_kv(latent, rotary_key):
        seen["key_value"] = torch.cat([latent, rotary_key], -1).transpose(1, 2)
        return expand(latent, rotary_key)

    def attention(module, query, *arguments, **options):
        seen["query"] = query.transpose(1, 2)
        seen["output"], seen["weights"] = attend(module, query, *arguments, **options)
        return seen["output"], seen["weights"]

    layer.indexer.forward, layer.expand_kv = index, expand_kv
    with mock.patch.object(modeling, "eager_attention_forward", attention):
        model(torch.randperm(1000)[None, :TOKENS], use_cache=False)
    return layer, seen, products.calls


def main():
    torch.manual_seed(0)
    layer, seen, calls = run_layer(DeepseekV32Model(CONFIG).eval())
    (index_query, index_key, _), (index_weights, _, scores) = calls
    teacher, scores = seen.pop("weights").detach().mean(1), scores.squeeze(-2)
    student = scores.masked_fill(teacher == 0, -torch.inf).log_softmax(-1)
    loss = (teacher * (teacher.log() - student).where(teacher > 0, 0)).sum(-1, keepdim=True)
    floats = index_query, index_key, index_weights
    for prefix, arrays in (("", floats), ("d_", torch.autograd.grad(loss.sum(), floats))):
        seen[f"{prefix}index_query"] = arrays[0]
        seen[f"{prefix}index_key"] = arrays[1].permute(0, 3, 1, 2)
        seen[f"{prefix}index_weights"] = arrays[2].squeeze(-2)
    seen |= {"scores": scores, "loss": loss, "kv_b_proj": layer.kv_b_proj.weight}
    large = ("query", "key_value", "kv_b_proj", "index_query", "index_key", "d_index_query")
    arrays = {n: (x.half() if n in large else x).detach().numpy() for n, x in seen.items()}
    np.savez_compressed(Path(__file__).with_name("deepseek_v32.npz"), scale=layer.scaling, **arrays)


if __name__ == "__main__":
    main()
