"""Record a real model's queries, keys and values for accuracy.py. It needs torch and transformers.

Each of some layers gives its first key-value head and that head's queries, after their rotation.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="what the model reads")
    parser.add_argument("output", type=Path, help="an .npz file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, nargs="+", default=[5, 11, 17, 23])
    parser.add_argument("--tokens", type=int, default=4096)
    arguments, layers = parser.parse_args(), []

    def recording(module: Any, *arrays: Any, **options: Any) -> Any:
        if module.layer_idx in arguments.layers:
            heads = module.num_key_value_groups, 1, 1
            layers.append([x[0, :n].transpose(0, 1) for x, n in zip(arrays, heads, strict=False)])
        return sdpa_attention_forward(module, *arrays, **options)

    transformers.AttentionInterface.register("recording", recording)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModel.from_pretrained(
        arguments.model, attn_implementation="recording", dtype=torch.float32
    )
    with torch.no_grad():
        model(
            tokenizer(arguments.text.read_text(), return_tensors="pt").input_ids[
                :, : arguments.tokens
            ]
        )
    arrays = (torch.stack(x).half().numpy() for x in zip(*layers, strict=True))
    np.savez(arguments.output, **dict(zip(("query", "key", "value"), arrays, strict=True)))


if __name__ == "__main__":
    main()
