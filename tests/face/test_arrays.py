"""The caller's arrays, as kernels find them."""

import ml_dtypes
import numpy as np
import pytest

from stridewise.arrays import address_of

CUBE = np.zeros((3, 4, 5), np.float32)


@pytest.mark.parametrize(
    "array",
    [
        CUBE,
        CUBE.T,
        CUBE[1:, ::-1, 2],
        CUBE[1, 2, 3, ...],
        CUBE[:0],
        np.broadcast_to(CUBE[2, 1], (7, 5)),
        CUBE.astype(ml_dtypes.bfloat16)[1],
    ],
    ids=["dense", "transposed", "reversed", "0-d", "empty", "read-only", "bfloat16"],
)
def test_an_address_is_the_one_that_numpy_reports(array):
    assert address_of(array) == array.ctypes.data
