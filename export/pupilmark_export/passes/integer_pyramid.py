"""Compute the image pyramid in INT8, in the space-to-depth layout that the stem convolutions read."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from pupilmark.arrays import Array
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.layers import PYRAMID_LAYER
from pupilmark_graph.queries import get_constant, get_input, get_producer, get_shape, infer_shapes, match_consumer_chain

_MAX_WEIGHT = 64  # larger weights can saturate x86's 16-bit sums
_UNIT_GAIN = 128  # the uint8 mask value that represents a gain of 1


class _BlockedImage(NamedTuple):
    """One scale of the pyramid, in the layout that `SpaceToDepthStemPass` produces."""

    dequantize: ir.Node
    block_size: int
    padding: Array
    """Pixels before the first row and the first column."""


class _AxisFilter(NamedTuple):
    """A pyramid step along one axis."""

    kernel: Array
    """(pixel in the output block, pixel in the input block, input block)"""
    pads: tuple[int, int]
    gains: Array
    """(output block, pixel in it): 0 in the padding, above 1 where the border truncates the blur, 1 elsewhere."""


class IntegerPyramidPass(ir.passes.InPlacePass):
    """Replace rows @ image @ columns, with the quantization and SpaceToDepth after it, by two INT8 operators.

    1. A convolution with stride 2 takes the finer scale's blocks to the coarser scale's.
    2. A constant mask zeroes the padding, and renormalizes the blur at the image's edges.

    It runs after `SpaceToDepthStemPass`, and needs no new range. It applies only if each row of the two matrices is
    a multiple of one kernel, shifted by two pixels.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(infer_shapes(model))
        scales = dict(filter(None, map(_match_blocks, model.graph)))
        for index, (image, coarse) in enumerate(scales.items()):
            by_rows = get_producer(image, "MatMul")
            by_columns = get_producer(by_rows.inputs[1], "MatMul") if by_rows else None
            if by_rows and by_columns and (fine := scales.get(get_input(by_columns))):
                rows = _factor_axis(get_constant(by_rows.inputs[0]), fine, coarse, axis=0)
                columns = _factor_axis(get_constant(by_columns.inputs[1]).T, fine, coarse, axis=1)
                if rows and columns:
                    _build_step(editor, f"{PYRAMID_LAYER}@{index}", fine.dequantize, coarse.dequantize, rows, columns)
        return editor.finish()


def _match_blocks(quantize: ir.Node) -> tuple[ir.Value, _BlockedImage] | None:
    """Return the float image that `quantize` reads and its blocks, if it feeds a SpaceToDepth stem."""
    chain = match_consumer_chain(quantize, "Pad", "Reshape", "Transpose", "Reshape", "Transpose", "DequantizeLinear")
    if not chain:
        return None
    block_size, pads = get_shape(chain[2].outputs[0])[2], get_constant(chain[1].inputs[1])
    if pads.min() < 0:  # a negative pad drops pixels that the blur reads
        return None
    return get_input(quantize), _BlockedImage(chain[-1], block_size, pads[2:4])


def _factor_axis(matrix: Array, fine: _BlockedImage, coarse: _BlockedImage, axis: int) -> _AxisFilter | None:
    """Split `matrix`, (coarse pixels, fine pixels), into a kernel over blocks and a gain for each coarse pixel."""
    middle = len(matrix) // 2
    offsets = np.flatnonzero(matrix[middle]) - 2 * middle
    taps = matrix[middle, offsets + 2 * middle]
    uniform = (np.arange(matrix.shape[1])[:, None] - 2 * np.arange(len(matrix))[:, None, None] == offsets) @ taps
    pixel_gains = matrix.sum(axis=1) / uniform.sum(axis=1)
    if not np.allclose(uniform * pixel_gains[:, None], matrix, atol=1e-6) or pixel_gains.max() ** 2 * _UNIT_GAIN > 255:
        return None

    size, padding = coarse.block_size, int(coarse.padding[axis])
    fine_count, coarse_count = (get_shape(image.dequantize.outputs[0])[2 + axis] for image in (fine, coarse))
    pixels = np.arange(size)[:, None]
    blocks, fine_pixels = np.divmod(2 * (pixels - padding) + offsets + fine.padding[axis], size)
    kernel = np.zeros((size, size, np.ptp(blocks) + 1))
    kernel[pixels, fine_pixels, blocks - blocks.min()] = taps
    gains = np.pad(pixel_gains, (padding, coarse_count * size - padding - len(matrix))).reshape(-1, size)
    return _AxisFilter(kernel, (-blocks.min(), max(2 * (coarse_count - 1) + blocks.max() + 1 - fine_count, 0)), gains)


def _build_step(
    editor: GraphEditor, name: str, fine: ir.Node, coarse: ir.Node, rows: _AxisFilter, columns: _AxisFilter
) -> None:
    channels, quantization = len(rows.kernel) ** 2, (get_input(coarse, 1), get_input(coarse, 2))
    kernel = np.einsum("aby,cdx->acbdyx", rows.kernel, columns.kernel)
    kernel = kernel.reshape(channels, channels, *kernel.shape[4:])
    integers = np.round(kernel * (_MAX_WEIGHT / kernel.max())).astype(np.int8)
    # The scale preserves the kernel's sum, so that rounding does not change the contrast.
    weights = _dequantize(editor, f"{name}.weight", integers, kernel[0].sum() / integers[0].sum())
    pads = [int(pad) for pair in zip(rows.pads, columns.pads, strict=True) for pad in pair]
    blurred = editor.add_node("Conv", name, fine.outputs[0], weights, strides=[2, 2], pads=pads)
    blurred = editor.add_node("QuantizeLinear", f"{name}.q", blurred, *quantization)
    blurred = editor.add_node("DequantizeLinear", f"{name}.dq", blurred, *quantization)

    gains = np.einsum("ya,xc->acyx", rows.gains, columns.gains).reshape(1, channels, len(rows.gains), -1)
    mask = _dequantize(editor, f"{name}.mask", np.round(gains * _UNIT_GAIN).astype(np.uint8), 1 / _UNIT_GAIN)
    masked = editor.add_node("Mul", f"{name}.masked", blurred, mask)
    coarse.replace_input_with(0, editor.add_node("QuantizeLinear", f"{name}.masked.q", masked, *quantization))


def _dequantize(editor: GraphEditor, name: str, integers: Array, scale: float) -> ir.Value:
    constants = {"integers": integers, "scale": np.float32(scale), "zero": np.zeros((), integers.dtype)}
    return editor.add_node(
        "DequantizeLinear", name, *(editor.add_constant(f"{name}.{key}", array) for key, array in constants.items())
    )
