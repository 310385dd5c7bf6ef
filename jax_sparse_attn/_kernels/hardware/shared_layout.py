"""A kernel's shared memory: its data, its pipelines, and a word for tensor memory's address."""

from collections.abc import Sequence

from cutlass import AddressSpace, Int32, cute

from . import cta, ptx
from .pipeline import Pipeline, barrier_at, make_pipeline

_STAGE_BYTES = 24  # three barriers, which is the most that a stage has


class SharedLayout(ptx.Static):
    def __init__(self, data_bytes: int, stages: Sequence[int]) -> None:
        """`stages` has a number for each pipeline."""
        self._barriers_at, self._stages = data_bytes, stages
        self._word_at = data_bytes + _STAGE_BYTES * sum(stages)
        self.size = self._word_at + 4

    def open(self) -> tuple[Int32, list[Pipeline], cute.Tensor]:
        """The data's address, the pipelines, and the word for `tensor_memory.allocate`."""
        data, pipelines = cta.allocate_bytes(self.size, 1024), []
        for i, stages in enumerate(self._stages):
            at = data + self._barriers_at + _STAGE_BYTES * sum(self._stages[:i])
            pipelines.append(make_pipeline(barrier_at(at), stages))
        word = cute.make_ptr(Int32, data + self._word_at, AddressSpace.smem)
        return data, pipelines, cute.make_tensor(word, cute.make_layout(1))
