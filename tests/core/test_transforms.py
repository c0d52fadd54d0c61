import numpy as np
import pytest

from offlinekit.base.types import strict_json
from offlinekit.edits.affine import Affine, Linear
from offlinekit.edits.edit import side_by_side
from offlinekit.edits.log import parse_transform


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


RELEASED = {
    "type": "normalize",
    "field": "actions",
    "method": "standard",
    "offset": [1.0, 2.0],
    "scale": [2.0, 4.0],
    "eps": 0.001,
    "clip": [[-1.0, None], [1.0, None]],
}


@pytest.mark.parametrize(
    "stored", [RELEASED, RELEASED | {"from_a_later_release": 1}, {"type": "absorb", "style": "dac"}]
)
def test_what_was_stored_is_written_back_as_it_was(stored):
    assert strict_json(parse_transform(stored)) == stored


def test_a_null_bound_does_not_clip():
    assert parse_transform(RELEASED).apply(np.array([9.0, 42.0])).tolist() == [1, 10]


@pytest.mark.parametrize(("times", "plus"), [(10, -5), (0, 1), (-0.3, 0)])
def test_a_reader_that_knows_only_offset_scale_and_clip_gets_a_scaling_right(times, plus):
    stored = strict_json(Linear.of("rewards", times, plus))
    older = parse_transform({key: stored[key] for key in RELEASED})
    values = np.array([-2.0, 0.1, 7.0])
    np.testing.assert_allclose(older.apply(values), values * times + plus)
    assert parse_transform(stored).apply(values).tolist() == (values * times + plus).tolist()
    assert older == parse_transform(stored)


@pytest.mark.parametrize("stored", [{"type": "blur"}, {"type": "absorb"}, RELEASED | {"clip": 3}])
def test_a_malformed_transform(stored):
    with pytest.raises(ValueError, match="incomplete or unknown"):
        parse_transform(stored)


def test_side_by_side_flattens_past_the_leading_axes():
    grid, scalar = np.arange(8).reshape(2, 2, 2), np.array([8, 9])
    assert side_by_side(grid, scalar).tolist() == [[0, 1, 2, 3, 8], [4, 5, 6, 7, 9]]
    assert side_by_side(grid[0], scalar[0], leading=0).tolist() == [0, 1, 2, 3, 8]
    assert side_by_side(grid[:0], scalar[:0]).shape == (0, 5)
