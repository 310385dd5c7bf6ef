"""The parameters of the token-sparse kernels.

A *list* belongs to one query and one key-value head. A *work item* is a list, or a *piece* of it,
and one group of its query heads. It walks the list in chunks of 32 entries. A second cache's
entries take the list's first places, and the main cache's follow them.
"""

from typing import NamedTuple

from ..params import Address, Float, Int, Long

HEADS, FEW_HEADS = 64, 16  # in a group: with wgmma or tcgen05, and with mma.sync
MAX_HEADS = 128  # for one key-value head
CHUNK, VALUE_DIM = 32, 512
LIST_MULTIPLE = 64  # of a list's padded length
MAX_PIECES = 32  # of a list
MERGE_LOADS = 8  # vectors that a thread of merge_pieces has on their way at once
SPAN_BYTES = 16
OWNER_BITS = 11  # add_entries has 2 ** this warps
MATRIX_BYTES = 512  # 16 entries by 16 heads of dS or of P, in the order of a left operand
ANY_FORMAT = "any"  # the catalog's `cache` for a kernel that reads all of these:
FORMATS = (None, "fp8", "fp8_rows", "fp8_latent", "mxfp8", "nvfp4")


class Channels(NamedTuple):
    """A token's row on the chip. A value is the start of a latent key, and follows any other."""

    key_dim: int
    value_first: int
    value_dim: int

    @classmethod
    def of(cls, head_dim: int) -> "Channels":
        return cls(head_dim, 0, VALUE_DIM) if head_dim >= VALUE_DIM else cls(*[head_dim] * 3)

    @property
    def width(self) -> int:
        return max(self.key_dim, self.value_first + self.value_dim)

    @property
    def slice(self) -> int:
        """The channels of its gradient that one CTA adds."""
        return 192 if self.width % 192 == 0 else 128


class Stored(NamedTuple):
    """Rows of keys or of values."""

    data: Address = None  # [keys, K, row_bytes]
    block_scales: Address = None  # [keys, K, scale_bytes]
    tensor_scale: Address = None  # one float32, or null
    format: Int = 0  # its place in FORMATS
    row_bytes: Int = 0
    scale_bytes: Int = 0
    first_row: Address = None  # one int32 for a view, or null. Values count it from the keys'


class Source(NamedTuple):
    """A cache and its lists. Each flat key is a page of its own, in its own place."""

    key: Stored = Stored()
    token_indices: Address = None  # [slots, top_k]
    top_k: Int = 0
    keys: Int = 0  # that a list can name
    page_table: Address = None  # null for flat keys
    pages: Int = 0
    page_size: Int = 0
    page_reciprocal: Long = 0
    page_rows: Int = 0  # strides in memory
    token_rows: Int = 0
    head_rows: Int = 0


class Pieces(NamedTuple):
    """The lists after the first `whole` lie in a row, and `lanes` of CTAs take a share each.

    A share is at most a period, so it has a piece of one list or of two. A gap after each list
    gives a share of two pieces fewer chunks. The piece of lane i and of the row's list j has the
    number i + j.
    """

    whole: Int
    count: Int = 0  # of work items for a head group: `lanes`, or twice that, empty ones included
    lanes: Int = 1
    period: Int = 1  # places from a list's start to the next one's
    share: Int = 1  # places. Both are multiples of CHUNK
    outputs: Address = None  # float32 [piece, G, value_dim], each 16 channels in a quad's order
    lse: Address = None  # [piece, G]
    max_logits: Address = None


class KeySums(NamedTuple):
    sums: Address = None  # float32 [B * S * K, width], each 16 channels in a quad's order
    by_entry: Int = 0  # if set, they are [slots, padded_top_k, width], and stored instead of added
    splits: Int = 1  # of a list
    split_entries: Int = 0  # a multiple of LIST_MULTIPLE
    together: Int = 1  # slices that neighbouring CTAs take


class Tokens(NamedTuple):
    query: Address  # [lists, G, H]
    # int32 [slots, 4]: the number of the sequence's first key, how many keys are visible, the
    # list's length, and the number of the first key in the second cache
    spans: Address
    cache: Source
    extra: Source
    value: Stored  # if they are separate
    sinks: Address  # float32 [B, N], or null
    first_slot: Int  # the query chunk's first list
    slots: Int  # its number of lists
    queries: Int  # lists in a batch row: T * K
    kv_heads: Int
    heads: Int  # G
    head_groups: Int
    looks_up: Int  # whether a cache has pages, or is a view
    main_at: Int  # the place of the main cache's first entry
    padded_top_k: Int  # places in a list
    scale: Float
    scale_log2: Float
    scale_factor: Address  # one positive float32 that multiplies both, or null
    # The forward kernel's:
    pieces: Pieces
    output: Address = None  # [lists, G, value_dim]
    lse: Address = None  # [lists, G]
    max_logits: Address = None
    counter: Address = None  # of claimed work items: one int32 that is zero at first, or null
    # The teacher's. With `weights` it reads `lse`, and without it writes that and `max_logits`:
    weights: Address = None  # float32 [lists, top_k], zero at first
    # The backward kernels':
    d_output: Address = None
    statistics: Address = None  # [slots, G], from prepare_rows
    d_scores: Address = None  # [work item, padded_top_k / 16, dS and P, heads / 16, MATRIX_BYTES]
    d_query: Address = None
    key_sums: KeySums = KeySums()
    boosts: Address = None  # float32 [B], or null: powers of two for the gradients of scores
    row_factors: Address = None  # their inverses


class SortLists(NamedTuple):
    """Both caches are one flat array here, and the given spans count from a batch row's start."""

    given: Tokens
    key_row: Address  # int32 [B]
    keys: Int  # in a batch row
    bucket_factor: Float  # its inverse
    token_indices: Address  # [slots, padded_top_k]
    spans: Address


class AddEntries(NamedTuple):
    tokens: Tokens  # with sums by entry
    sums: Address  # by key
    row_bytes: Int


class MergePieces(NamedTuple):
    tokens: Tokens
    value_dim: Int
    vectors: Int  # of four channels, for each thread: 1, 2 or 4
