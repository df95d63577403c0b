"""Inner loops on vectors of ``LANES`` float32 values, written as Numba intrinsics.

Numba vectorises a loop over the lanes, but stores the running sums to memory at every step. With an explicit vector
type they stay in registers, which is 1.7 times as fast and compiles faster. LLVM splits the type to suit any processor.

No intrinsic checks bounds. Tables are C-contiguous float32 arrays whose last axis has ``LANES`` elements. Numba's cache
does not notice changes to this file: delete the callers' cached kernels after editing it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 64
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_CACHE_LINE_BYTES = 64


def allocate_table(*shape: int, zeroed: bool = True) -> np.ndarray:
    """A float32 array of shape ``(*shape, LANES)``, aligned so that no load spans two cache lines."""
    size = int(np.prod(shape)) * LANES
    buffer = (np.zeros if zeroed else np.empty)(size + _CACHE_LINE_BYTES // 4, np.float32)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // 4
    return buffer[start : start + size].reshape(*shape, LANES)


class _Emitter:
    """Emits LLVM instructions. Array arguments become pointers to their data."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def load_scalar(self, array: Any, index: Any) -> Any:
        return self.builder.load(self.builder.gep(array, [index]))

    def locate_vector(self, table: Any, row: Any) -> Any:
        row = self.builder.zext(row, ir.IntType(64))
        return self.builder.gep(self.builder.bitcast(table, _VECTOR.as_pointer()), [row])

    def load_vector(self, pointer: Any) -> Any:
        return self.builder.load(pointer, align=4)

    def broadcast_scalar(self, scalar: Any) -> Any:
        zeros = ir.Constant(_VECTOR, None)
        first_lane = self.builder.insert_element(zeros, scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(first_lane, zeros, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))

    def add_product(self, target: Any, scalar: Any, vector: Any) -> None:
        product = self.builder.fmul(self.broadcast_scalar(scalar), vector, flags=["contract"])
        self.builder.store(self.builder.fadd(self.load_vector(target), product, flags=["contract"]), target, align=4)


@intrinsic
def gather_weighted_sum(_: Any, indices: Any, data: Any, first: Any, last: Any, table: Any, out: Any, row: Any) -> Any:
    """``out[row] = data[first:last] @ table[indices[first:last]]``."""

    def emit_code(*arguments: Any) -> None:
        emitter = _Emitter(*arguments)
        indices, data, first, last, table, out, row = emitter.arguments
        total = cgutils.alloca_once_value(emitter.builder, ir.Constant(_VECTOR, None))
        with cgutils.for_range(emitter.builder, last, start=first) as loop:
            source = emitter.locate_vector(table, emitter.load_scalar(indices, loop.index))
            emitter.add_product(total, emitter.load_scalar(data, loop.index), emitter.load_vector(source))
        emitter.builder.store(emitter.load_vector(total), emitter.locate_vector(out, row), align=4)

    return types.void(indices, data, types.int64, types.int64, table, out, types.int64), emit_code


@intrinsic
def scatter_scaled_row(_: Any, indices: Any, data: Any, first: Any, last: Any, table: Any, row: Any, out: Any) -> Any:
    """``out[indices[first:last]] += data[first:last, None] * table[row]``."""

    def emit_code(*arguments: Any) -> None:
        emitter = _Emitter(*arguments)
        indices, data, first, last, table, row, out = emitter.arguments
        vector = emitter.load_vector(emitter.locate_vector(table, row))
        with cgutils.for_range(emitter.builder, last, start=first) as loop:
            target = emitter.locate_vector(out, emitter.load_scalar(indices, loop.index))
            emitter.add_product(target, emitter.load_scalar(data, loop.index), vector)

    return types.void(indices, data, types.int64, types.int64, table, types.int64, out), emit_code


@intrinsic
def score_tile(_: Any, queries: Any, query: Any, tiles: Any, tile: Any, width: Any, threshold: Any, out: Any) -> Any:
    """``out[:] = queries[query] @ tiles[tile]``, of ``width`` terms. Return a bit mask of ``out > threshold``."""

    def emit_code(*arguments: Any) -> Any:
        emitter = _Emitter(*arguments)
        builder = emitter.builder
        queries, query, tiles, tile, width, threshold, out = emitter.arguments
        total = cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None))
        with cgutils.for_range(builder, width) as loop:
            factor = emitter.load_scalar(queries, builder.add(builder.mul(query, width), loop.index))
            source = emitter.locate_vector(tiles, builder.add(builder.mul(tile, width), loop.index))
            emitter.add_product(total, factor, emitter.load_vector(source))
        scores = emitter.load_vector(total)
        builder.store(scores, builder.bitcast(out, _VECTOR.as_pointer()), align=4)
        return builder.bitcast(builder.fcmp_ordered(">", scores, emitter.broadcast_scalar(threshold)), ir.IntType(64))

    return types.int64(queries, types.int64, tiles, types.int64, types.int64, types.float32, out), emit_code


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """The index of the lowest set bit of a non-zero ``mask``."""

    def emit_code(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit_code
