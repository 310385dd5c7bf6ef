"""Find a block's bucket in a hash table, where blocks have no dense numbering."""

from cutlass import Constexpr, Int32, Uint32, cute

from ..hardware import ptx


@cute.jit
def find_bucket(
    names: cute.Tensor, words: Constexpr, first: Int32, size: Int32, name: Int32
) -> Int32:
    """Among `size` buckets from `first` on, or -1 if they are all taken.

    A bucket has `words`, of which the first is its positive name, or 0.
    """
    mixed = Uint32(name) * Uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * Uint32(0x85EBCA6B)
    at = Int32(ptx.divide(mixed >> 1, size)[1])
    found, tries = Int32(-1), size
    while (found < 0) & (tries > 0):
        word = (first + at) * words
        owner = names[word]  # a name never changes, so only a zero can be stale
        if owner == 0:
            owner = cute.arch.atomic_cas(names.iterator + word, cmp=Int32(0), val=name)
        found = ptx.select((owner == 0) | (owner == name), first + at, -1)
        at = ptx.select(at + 1 < size, at + 1, 0)
        tries -= 1
    return found
