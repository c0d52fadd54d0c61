"""Any chain of stages keeps the format's rules, and every transition true."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offlinekit as ok
from offlinekit.fields import spaces
from offlinekit.storage import blocks
from offlinekit.training import Normalizer
from tests.support.data import rollouts
from tests.support.meanings import with_spaces
from tests.support.rules import assert_canonical

STAGES = [
    lambda d: ok.select(d, top="60%"),
    lambda d: ok.select(d, sample="70%", last=3),
    lambda d: ok.select(d, stride=2),
    lambda d: ok.select(d, where_step="step != 1"),
    lambda d: ok.mask(d, name="start", first=2),
    lambda d: ok.mask(d, name="best", top=1),
    lambda d: ok.mix(expert=d, offline=d, label=["a", "b"], balance=True),
    lambda d: ok.normalize(d, field=["observations", "actions=min-max", "rewards"], eps=1e-3),
    lambda d: ok.edit(d, scale="observations=-2", shift="observations=1", clip="actions=0.5"),
    lambda d: ok.derive(
        d,
        returns_to_go=True,
        timesteps=True,
        next_actions=True,
        sample_weights="return",
        after_cut=True,
    ),
]


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 7), min_size=1, max_size=5),
    chain=st.lists(st.sampled_from(range(len(STAGES))), min_size=1, max_size=4),
    style=st.sampled_from(["smodice", "valuedice", "dac", "indicator"]),
    stored=st.booleans(),
    piece_bytes=st.sampled_from([64, 1 << 20]),
)
@pytest.mark.warns("expert-is-a-mixture")
def test_chains(flat, monkeypatch, lengths, chain, style, stored, piece_bytes):
    monkeypatch.setattr(blocks, "PIECE_BYTES", piece_bytes)
    arrays = rollouts(lengths)
    following = arrays["next_observations"] if stored else arrays.pop("next_observations")
    path = flat(arrays | {"infos/row": np.arange(sum(lengths))})
    lazy = ok.open(path)
    known = {"actions": spaces.box(-1, 1), "observations": spaces.box(-99, 99)}
    lazy = filed = with_spaces(lazy, known)

    last = [lambda d: ok.absorb(d, style=style), lambda d: ok.select(d, stride=2)]
    for number, stage in enumerate([*(STAGES[index] for index in chain), *last]):
        lazy, output = stage(lazy), path.with_suffix(f".{number}")
        ok.save(stage(filed), output)
        written, filed, loaded = assert_canonical(output), ok.open(output), ok.load(output)
        np.testing.assert_equal(loaded, ok.load(lazy))

        # Each row still follows from the row of the source that it says it came from.
        real = ~loaded.get("absorbing", np.zeros(filed.steps, bool))
        rows, replay = loaded["infos/row"], Normalizer.from_file(output).observation
        origins = (np.cumsum(lengths) - lengths)[written["episodes/source_episode"]]
        starts = real[filed.first_rows]
        assert (rows[filed.first_rows] == origins + written["episodes/first_step"])[starts].all()
        np.testing.assert_allclose(
            loaded["observations"][real], replay(arrays["observations"][rows[real]]), 1e-4, 1e-4
        )
        goes_on = real & loaded["has_next"] & ~arrays["terminals"][rows]
        np.testing.assert_allclose(
            loaded["next_observations"][goes_on], replay(following[rows])[goes_on], 1e-4, 1e-4
        )
        for name, space in filed.spaces.items():
            low, high = spaces.bounds(space, filed[name].row_shape)
            assert (low <= loaded[name]).all() and (loaded[name] <= high).all()
