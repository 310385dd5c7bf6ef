"""Types for csrc/module.cc."""

initialize: object
execute: object

def register_kernel(
    name: str,
    cubin: bytes,
    symbol: str,
    threads: int,
    shared_bytes: int,
    ctas_per_sm: int,
    parameter_bytes: list[int],
    cuda: int,
    release: int,
    starts_early: bool,
    /,
) -> None: ...
