"""Fast sparse attention for JAX."""

from ._attention import block_sparse_attention
from ._combine import combine
from ._config import Config
from ._cuda.installed import EXPORT_SAFETY_CHECKS
from ._indexer_loss import indexer_loss
from ._packing import Packing
from ._primitives.primitive import FallbackWarning
from ._quantized import Quantized, quantize
from ._select import select_blocks
from ._token_attention import token_sparse_attention

__version__ = "0.1.0"
__all__ = [
    "EXPORT_SAFETY_CHECKS",
    "Config",
    "FallbackWarning",
    "Packing",
    "Quantized",
    "block_sparse_attention",
    "combine",
    "indexer_loss",
    "quantize",
    "select_blocks",
    "token_sparse_attention",
]
