"""Rounds convolution kernels to integers, with errors that cancel on smooth inputs."""

import numpy as np

from pupilmark.arrays import Array

# The assumed correlation of adjacent cells in a convolution's input. On validation faces, 0.6 to 0.8 do equally well.
_NEIGHBOR_CORRELATION = 0.7


def round_kernels(weights: Array, max_weight: int) -> Array:
    """Round (outputs, inputs, height, width) `weights`, in quantization steps, to int8 within ±`max_weight`.

    Each tap's rounding error is subtracted from its kernel's remaining taps, in the proportions that minimize the
    output's squared error. This is GPTQ's update (Frantar et al., 2023), with an assumed covariance in place of data.
    """
    rows, columns = (
        _NEIGHBOR_CORRELATION ** np.abs(np.arange(size)[:, None] - np.arange(size)) for size in weights.shape[2:]
    )
    factor = np.linalg.cholesky(np.linalg.inv(np.kron(rows, columns))).T
    taps = weights.reshape(-1, len(factor)).astype(np.float64)
    for index, row in enumerate(factor):
        error = taps[:, index] - taps[:, index].round().clip(-max_weight, max_weight)
        taps[:, index:] -= np.outer(error, row[index:] / row[index])
    return taps.round().astype(np.int8).reshape(weights.shape)
