import numpy as np
import pytest

from offlinekit.core.transforms import Affine


@pytest.mark.parametrize("clip", [None, (np.array(-1.0), np.array(0.5))])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int16])
@pytest.mark.parametrize("shape", [(3, 17), (10_001, 17), (200_001,), (9_001, 4, 5), (3, 70_000)])
def test_small_and_large_blocks_give_the_same_bits(shape, dtype, clip):
    rng = np.random.default_rng(0)
    values = (10 * rng.standard_normal(shape)).astype(dtype)
    offset, scale = rng.standard_normal(shape[1:]), rng.uniform(1, 9, shape[1:])
    expected = ((values.astype(np.float64) - offset) / scale).clip(*clip or (-np.inf, np.inf))
    result = Affine("observations", "standard", offset, scale, clip=clip).apply(values)
    expected = expected if dtype is np.float64 else expected.astype(np.float32)
    np.testing.assert_array_equal(result, expected, strict=True)
