"""Fast sparse attention for JAX."""

from ._attention import block_sparse_attention
from ._combine import combine
from ._config import Config
from ._cuda.installed import EXPORT_SAFETY_CHECKS
from ._packing import Packing
from ._primitives.primitive import FallbackWarning

__version__ = "0.1.0"
__all__ = [
    "EXPORT_SAFETY_CHECKS",
    "Config",
    "FallbackWarning",
    "Packing",
    "block_sparse_attention",
    "combine",
]
