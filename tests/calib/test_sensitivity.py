"""The selection of layers to keep in FP32."""

import numpy as np
import pytest

from pupilmark_calib.sensitivity import select_float_layers


@pytest.mark.parametrize("seed", range(20))
def test_select_float_layers_is_minimal_for_additive_errors(seed):
    errors = dict(zip("abcdefg", np.random.default_rng(seed).exponential(0.5, 7), strict=True))

    def get_tolerance_ratio(float_layers):
        return sum(error for layer, error in errors.items() if layer not in float_layers)

    max_quantized_count = np.searchsorted(np.cumsum(sorted(errors.values())), 1)
    assert len(select_float_layers(list(errors), get_tolerance_ratio)) == len(errors) - max_quantized_count
