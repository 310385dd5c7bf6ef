"""One small hostile call of each operation, for the rules that hold for all of them.

Each has two batch rows, and an even number of queries and heads, so that a mesh can split them.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from support.cases import make_case
from support.paging import paginate
from support.token_caches import Kept, make_cache_case
from support.token_loss_oracle import make_loss_case
from support.token_select_oracle import stored

# As in _primitives/axes.py: "b" is the batch, "t" the queries and "h" heads that can be split.
AXES = {
    **dict.fromkeys(("query", "index_query", "block_indices"), "bth"),
    **dict.fromkeys(("key", "value"), "b.h"),
    **dict.fromkeys(("index_key", "key_value", "extra_key_value"), "b"),
    **dict.fromkeys(("page_table", "extra_page_table"), "b"),
    **dict.fromkeys(("query_positions", "extra_token_indices"), "bt"),
    **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), "b"),
    **dict.fromkeys(("packing", "token_indices", "top_k_lengths", "index_weights"), "bt"),
    **dict.fromkeys(("outputs", "residuals"), ".bth"),
    "sinks": "h",
}
POOL_AXES = {"key": "..h", "value": "..h", "index_key": "", "key_value": "", "extra_key_value": ""}
CACHES = ("key", "value", "index_key", "key_value")
KEYS, PAGE_SIZE = 640, 32


@functools.cache
def _made(make, seed, filler):
    with jax.default_device(jax.devices("cpu")[0]):
        return make(seed, filler)


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    function: Callable  # takes the arrays by name
    make: Callable  # (seed, filler for what must not matter) -> the arrays by name
    floats: tuple = ()  # the arrays that the kernels give gradients for
    result_axes: str = "bth"

    def arrays(self, seed=0, filler=np.nan):
        return jax.tree.map(np.array, _made(self.make, seed, filler))

    def __call__(self, arrays, **options):
        """Return a list of results, whose axes begin with `result_axes`."""
        return jax.tree.leaves(self.function(**arrays, **options))

    def with_gradients(self, arrays, **options):
        """Return the results, and the gradients by name."""

        def total(floats):
            results = self(arrays | floats, **options)
            finite = (jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32) for x in results[:2])
            return sum(jnp.sin(x).sum() for x in finite), results

        return jax.grad(total, has_aux=True)({name: arrays[name] for name in self.floats})[::-1]

    def step(self, backend=None, **options):
        """A function of the arrays that gives the results, and any gradients."""
        options |= backend.options() if backend else {}
        if self.floats:
            return functools.partial(self.with_gradients, **options)
        return lambda arrays: (self(arrays, **options), {})


def axes_of(arrays):
    """For each leaf, in a tree like `arrays`. A tensor scale has none."""
    table = AXES | POOL_AXES if "page_table" in arrays else AXES
    if "index_weights" in arrays:  # DeepSeek's index heads are summed
        table = table | {"index_query": "bt"}
    if {"key_value", "value"} <= set(arrays):  # not one latent for all heads
        table = table | {"key_value": "b.h", "token_indices": "bth"}
    return {
        name: jax.tree.map(lambda x, name=name: table[name] if x.ndim else "", tree)
        for name, tree in arrays.items()
    }


def sliced(arrays, letter, part):
    """With only a part of the batch or of the queries."""

    def cut(x, axes):
        return x[(slice(None),) * axes.index(letter) + (part,)] if letter in axes else x

    return jax.tree.map(cut, arrays, axes_of(arrays))


def _block_arrays(
    seed, filler, *, queries, packed=False, paged=False, format=None, dense=False, wide=False
):
    if packed:
        layout = {"offsets": ([[0, 3, 17], [1, 1, queries]], [[0, 131, 600], [0, 70, 555]])}
    else:
        lengths = {
            "key_value_seq_lengths": [KEYS, 333],
            "query_seq_lengths": [queries - 1, queries],
        }
        layout = {name: np.int32(x) for name, x in lengths.items()}
    case = make_case(
        batch=2, queries=queries, keys=KEYS, head_dim=128 if format or wide else 64,
        block_size=64, indices=np.arange(KEYS // 64) if dense else None, is_causal=True,
        filler=None, seed=seed, **layout,
    )  # fmt: skip
    clean, case = case, case.filled(np.nan)
    arrays = dict(zip(("query", "key", "value", "block_indices"), case.arrays, strict=True))
    arrays |= {"packing": case.api_options()["packing"]} if packed else layout
    # The indexer's arrays do not matter where all the heads that they stand for do not.
    unused = np.isnan(np.float32(case.key)).all(2, keepdims=True)
    arrays["index_key"] = np.where(unused, case.key[:, :, :1], clean.value[:, :, :1])
    arrays["index_query"] = case.query[:, :, 1::4]
    if paged:
        (arrays["key"], arrays["value"]), arrays["page_table"], _ = paginate(case, PAGE_SIZE, 0.1)
    for name in ("query", "key", "value", "index_query", "index_key"):
        arrays[name] = np.where(np.isnan(arrays[name]), filler, arrays[name]).astype(jnp.bfloat16)
    for name in ("key", "value") if format else ():
        arrays[name] = jsa.quantize(arrays[name], format, tensor_scale=0.01 * (1 + seed))
    return arrays


def _without(arrays, *names):
    return {name: x for name, x in arrays.items() if name not in names}


def _sinks(seed, heads=8):
    return np.random.default_rng(seed).standard_normal(heads, np.float32)


def _attention(name, floats=(), **sizes):
    def make(seed, filler):
        arrays = _without(_block_arrays(seed, filler, **sizes), "index_query", "index_key")
        return arrays | {"sinks": _sinks(seed)}

    options = {"block_size": 64, "is_causal": True, "return_residual": True}
    return Operation(name, functools.partial(jsa.block_sparse_attention, **options), make, floats)


def _window(name):
    """Without lists."""
    listed = _attention(name, _FLOATS, queries=20, packed=True, dense=True)
    return dataclasses.replace(
        listed,
        function=functools.partial(listed.function, block_indices=None, local_window_size=(150, 0)),
        make=lambda *arguments: _without(listed.make(*arguments), "block_indices"),
    )


def _narrow(name):
    plain = _attention(name, queries=20, format="fp8")

    def make(seed, filler):
        arrays = plain.make(seed, filler)
        return arrays | {"query": jsa.quantize(arrays["query"], "fp8", tensor_scale=0.06 + seed)}

    return dataclasses.replace(plain, make=make)


def _viewed(name):
    plain = _attention(name, queries=2, paged=True)

    @functools.wraps(jsa.block_sparse_attention)
    def attend(key, value, **arguments):
        return plain.function(key=jsa.View(key), value=jsa.View(value), **arguments)

    return dataclasses.replace(plain, function=attend)


def _selection(name, tokens=False, narrow=False, **sizes):
    def make(seed, filler):
        """Small integers make the scores exact."""
        arrays = _block_arrays(seed, np.nan, dense=True, wide=narrow == "nvfp4", **sizes)
        if "page_table" in arrays:
            arrays["index_key"] = arrays["value"][:, :, :1]
        for name in ("index_query", "index_key"):
            x = np.float32(arrays[name]).clip(-3, 3).round()
            arrays[name] = np.where(np.isnan(x), filler, x).astype(jnp.bfloat16)
            if narrow == "nvfp4":
                arrays[name] = stored(np.float32(arrays[name]).clip(-3, 3), narrow, seed)[0]
            elif narrow:
                data = arrays[name].astype(np.float32).clip(-448, 448).astype(jnp.float8_e4m3fn)
                scales = np.where(np.isnan(x[..., :1]), filler, 1 + abs(x[..., :1]))
                arrays[name] = jsa.Quantized(data, np.float32(scales), np.float32(1 + seed))
        if tokens:
            shape = arrays["index_query"].shape[:3]
            arrays["index_weights"] = np.float32(np.random.default_rng(seed).integers(-2, 4, shape))
        return _without(arrays, "query", "key", "value", "block_indices")

    if tokens:
        select = functools.partial(jsa.select_tokens, top_k=40, is_causal=True, return_scores=True)
        return Operation(name, select, make, result_axes="bt")
    options = {"top_k": 4, "block_size": 64, "is_causal": True}
    return Operation(name, functools.partial(jsa.select_blocks, **options), make)


def _loss(name, dense=False, **sizes):
    def make(seed, filler):
        arrays = _block_arrays(seed, filler, queries=20, dense=dense, **sizes)
        return _without(arrays, "value", *["block_indices"] * dense)

    options = {"block_size": 64, "is_causal": True} | ({"block_indices": None} if dense else {})
    function = functools.partial(jsa.indexer_loss, **options)
    return Operation(name, function, make, ("index_query", "index_key"))


def _tokens(name, floats, *caches, heads=18, **sizes):
    def make(seed, filler):
        case = make_cache_case(
            *caches, heads=heads, lengths=True, filler=filler, seed=seed, **sizes
        )
        given = _without(case.disguise(case.key_value), "is_causal")
        arrays = {name: x for name, x in given.items() if x is not None}
        arrays |= {"query": case.query, "sinks": _sinks(seed, heads)}
        return jax.tree.map(lambda x: np.int32(x) if x.dtype == np.int64 else x, arrays)

    flags = {"is_causal": True, "return_residual": True, "return_max_logits": True}
    return Operation(name, functools.partial(jsa.token_sparse_attention, **flags), make, floats)


def _token_loss(name, top_k, **layout):
    def make(seed, filler):
        case = make_loss_case(
            batch=2, queries=6, keys=KEYS, heads=8, index_heads=4, top_k=top_k, is_causal=True,
            lengths=bool(top_k), filler=filler, seed=seed, **layout,
        )  # fmt: skip
        arrays = dict(zip(floats, case.index, strict=True))
        arrays |= {"query": case.teacher.query, "key_value": case.teacher.key}
        arrays |= _without(case.api_options(), "is_causal")
        if top_k:
            arrays |= {
                "token_indices": case.lists,
                "top_k_lengths": np.int32(arrays["top_k_lengths"]),
            }
        return arrays

    floats = ("index_query", "index_key", "index_weights")
    options = {"is_causal": True} | ({} if top_k else {"token_indices": None})
    function = functools.partial(jsa.token_indexer_loss, **options)
    return Operation(name, function, make, floats, result_axes="bt")


def _parts(seed, filler):
    rng, shape = np.random.default_rng(seed), (3, 2, 6, 8, 64)
    outputs, residuals = rng.standard_normal(shape), rng.standard_normal(shape[:-1], np.float32)
    ignored = rng.random(shape[:-1]) < 0.4
    outputs[ignored], residuals[ignored] = filler, -np.inf
    return {"outputs": outputs.astype(jnp.bfloat16), "residuals": residuals, "sinks": _sinks(seed)}


_FLOATS, _LATENT = ("query", "key", "value", "sinks"), ("query", "key_value", "sinks")
OPERATIONS = [
    _attention("prefill", _FLOATS, queries=20),
    _attention("packed prefill", _FLOATS, queries=20, packed=True),
    _attention("decode", _FLOATS, queries=2),
    _attention("paged mix", queries=20, packed=True, paged=True),
    _attention("fp8 prefill", queries=20, format="fp8"),
    _narrow("narrow prefill"),
    _attention("paged nvfp4 decode", queries=2, paged=True, format="nvfp4"),
    _window("window"),
    _viewed("viewed decode"),
    Operation("combine", jsa.combine, _parts, ("outputs", "residuals", "sinks")),
    _selection("selection", queries=20),
    _selection("paged selection", queries=2, paged=True),
    _selection("nvfp4 selection", narrow="nvfp4", queries=20),
    _selection("mixed selection", queries=20, packed=True, paged=True),
    _loss("loss"),
    _loss("dense packed loss", dense=True, packed=True),
    _tokens("tokens", (*_LATENT, "extra_key_value"), Kept(), Kept(top_k=20), layout="packed"),
    _tokens(
        "paged tokens",
        (),
        Kept("fp8_latent", PAGE_SIZE, 300),
        Kept("mxfp8", 3),
        layout="positions",
        queries=2,
    ),
    _tokens(
        "tokens with values",
        (*_LATENT, "value"),
        Kept(top_k=300),
        layout="positions",
        heads=8,
        kv_heads=2,
        head_dim=128,
    ),
    _selection("token selection", tokens=True, queries=20, packed=True),
    _selection("paged fp8 token selection", tokens=True, narrow=True, queries=2, paged=True),
    _token_loss("token loss", 70, offsets=([[0, 3, 5], [1, 1, 6]], [[0, 131, 600], [0, 70, 555]])),
    _token_loss(
        "dense token loss",
        None,
        query_seq_lengths=np.int32([5, 6]),
        key_value_seq_lengths=np.int32([KEYS, 333]),
    ),
]


def every_operation(having=AXES, but=None, differentiable=False):
    """Parametrize a test over the operations that take any of these arrays."""
    chosen = [x for x in OPERATIONS if x.name != but and set(x.arrays()) & set(having)]
    chosen = [x for x in chosen if x.floats or not differentiable]
    rare = ("dense token loss", "paged fp8 token selection", "viewed decode", "mixed selection")
    rare += ("fp8 prefill", "nvfp4 selection")
    marks = {name: [pytest.mark.full] for name in rare}
    cases = [pytest.param(x, id=x.name, marks=marks.get(x.name, ())) for x in chosen]
    return pytest.mark.parametrize("operation", cases)
