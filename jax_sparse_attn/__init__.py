"""Fast sparse attention for JAX."""

import sys as _sys

from ._api.block_sparse_attention import block_sparse_attention
from ._api.combine import combine
from ._api.indexer_loss import indexer_loss
from ._api.packing import Packing
from ._api.quantized import Quantized, quantize
from ._api.select_blocks import select_blocks
from ._api.select_tokens import select_tokens
from ._api.token_indexer_loss import token_indexer_loss
from ._api.token_sparse_attention import token_sparse_attention
from ._api.view import View
from ._base.config import Config
from ._cuda.runtime.installed import EXPORT_SAFETY_CHECKS
from ._primitives.primitive import FallbackWarning
from ._primitives.sharding import ShardingWarning

__version__ = "0.1.0"
__all__ = [
    "EXPORT_SAFETY_CHECKS",
    "Config",
    "FallbackWarning",
    "Packing",
    "Quantized",
    "ShardingWarning",
    "View",
    "block_sparse_attention",
    "combine",
    "indexer_loss",
    "quantize",
    "select_blocks",
    "select_tokens",
    "token_indexer_loss",
    "token_sparse_attention",
]

# A pickle names its class's module. New ones name this one, and those of version 0.1 lead here.
for _class in (Config, FallbackWarning, Packing, Quantized, ShardingWarning, View):
    _class.__module__ = __name__
for _old in (
    *("attention", "combine", "indexer_loss", "select", "token_attention"),
    *("config", "packing", "quantized"),
):
    _sys.modules[f"{__name__}._{_old}"] = _sys.modules[__name__]
