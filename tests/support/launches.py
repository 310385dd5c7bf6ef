"""What a launch must satisfy, whatever the GPU that happens to run it."""


def bytes_after(program, place):
    array = [*program._operands.values(), *program._results.values()][place.buffer]
    return array.size * array.dtype.itemsize - place.offset


def tensor_maps(kernel, values):
    kinds = kernel.variant.parameters
    return [values[name] for name in kinds if kinds[name] == "tensor_map" and values[name]]


def check_tensor_maps(program, kernel, values):
    """Blackwell reads near a map's base for elements out of bounds, which Hopper does not show."""
    for base, dims, box, strides in tensor_maps(kernel, values):
        assert all(0 < size < 2**31 for size in dims)
        assert all(0 < side <= 256 for side in box)
        assert all(stride % 16 == 0 and stride < 2**40 for stride in strides)
        assert base.offset >= 0, "a tensor map starts before its buffer"
        reach = 2 * dims[0] + sum((n - 1) * step for n, step in zip(dims[1:], strides, strict=True))
        assert reach == bytes_after(program, base), "a tensor map does not end with its buffer"
