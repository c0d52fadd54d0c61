"""Any slice of a video equals the same frames of one plain pass through PyAV."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest

from offlinekit.base.messages import DataError
from offlinekit.fields.field import ArrayField
from offlinekit.storage import cache
from offlinekit.storage.media import clips, mp4, video
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.sample_tables import plain_samples
from tests.support.droid import frame_numbers, write_video

FRAMES = 40
ENCODINGS = {
    "one key frame": {},
    "B-frames": {"g": 7, "bf": 3},
    "open groups": {"g": 8, "bf": 3, "x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    "short groups": {"g": 2},
    "OpenCV's codec": {"codec": "mpeg4", "g": 12},
}


def frames_of(path):
    header = video.read_header(path, "video")
    return video.Frames(header, header.frames)


def decoded(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.fixture(scope="module", params=ENCODINGS.values(), ids=ENCODINGS.keys())
def path(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", FRAMES, **request.param)


@pytest.fixture
def decodes(monkeypatch):
    """The number of each frame that is decoded."""
    numbers, original = [], clips.Decoder.next_frame

    def next_frame(decoder):
        numbers.append(decoder.position)
        return original(decoder)

    monkeypatch.setattr(clips.Decoder, "next_frame", next_frame)
    return numbers


@pytest.mark.parametrize("waiting_bytes", [0, 1 << 20])
def test_slices_in_any_order_and_thread(path, monkeypatch, waiting_bytes):
    monkeypatch.setattr(cache, "recent", cache.LruCache(waiting_bytes))
    frames, expected = frames_of(path), decoded(path)
    starts = np.random.default_rng(0).permutation(FRAMES).tolist()
    slices = [slice(start, start + start % 4) for start in starts]
    with ThreadPoolExecutor(3) as pool:
        for rows, images in zip(slices, pool.map(frames.__getitem__, slices), strict=True):
            np.testing.assert_array_equal(images, expected[rows])
    np.testing.assert_array_equal(frames[starts[:9] * 2], expected[starts[:9] * 2])


@pytest.mark.parametrize(
    "spans",
    [
        [(0, 10), (10, 20), (20, 40)],
        [(10, 20), (0, 10), (30, 40), (20, 30)],
        [(0, 20), (1, 21), (20, 40)],
    ],
    ids=["in turn", "out of turn", "overlapping"],
)
def test_each_frame_is_decoded_once_and_nothing_is_held_after(tmp_path, decodes, spans):
    frames = frames_of(write_video(tmp_path / "a.mp4", FRAMES, sc_threshold=0))
    for start, stop in spans:
        frames[start:stop]
    assert decodes == list(range(FRAMES))
    assert not any(cache.recent.pop(frames._key(number)) is not None for number in range(FRAMES))


def test_a_far_frame_is_reached_from_its_key_frame(tmp_path, decodes):
    frames_of(write_video(tmp_path / "a.mp4", FRAMES, g=10, sc_threshold=0))[32:33]
    assert decodes == [30, 31, 32]


def test_a_cut_video_is_never_padded(tmp_path):
    path = tmp_path / "front.mp4"
    # With its index at the front, half a file still opens.
    with (
        av.open(str(write_video(tmp_path / "a.mp4", FRAMES))) as source,
        av.open(str(path), "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    whole = path.read_bytes()
    for size in np.random.default_rng(0).integers(0, len(whole) - 8, 20):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match="video"):
            frames_of(path)[:][FRAMES - 1]


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", 3)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(DataError, match="cannot be read"):
        frames_of(tmp_path / "a.mp4")


def test_a_tag_that_is_not_utf8(tmp_path):
    path = write_video(tmp_path / "video.mp4", 3)
    stored, expected = path.read_bytes(), decoded(path)
    assert b"VideoHandler" in stored
    path.write_bytes(stored.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    np.testing.assert_array_equal(frames_of(path)[0:3], expected)


def write_planes(path, yuv, *, first=0, options=None, colours=(2, 0)):
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream("libx264", rate=60, options={"g": "10"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 32, 16, "yuv420p"
        context.colorspace, context.color_range = colours
        for number, (luma, blue, red) in enumerate(yuv):
            planes = np.repeat(np.uint8([luma, blue, red]), [16, 4, 4])[:, None].repeat(32, axis=1)
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts, frame.time_base = first + number, Fraction(1, 60)
            frame.colorspace, frame.color_range = colours
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("how", "count"),
    [
        ({"first": -1}, 39),
        ({"first": -13}, 27),
        ({"first": 5}, 40),
        ({"options": {"movflags": "frag_keyframe"}}, 40),
        ({"options": {"movflags": "frag_keyframe+empty_moov"}}, 40),
    ],
    ids=str,
)
def test_edit_lists_and_fragments_give_the_frames_that_a_player_shows(tmp_path, how, count):
    path = write_planes(tmp_path / "a.mp4", [(40 + 4 * i, 128, 128) for i in range(40)], **how)
    frames = frames_of(path)
    assert len(frames) == count
    np.testing.assert_array_equal(frames[[count - 1, 0, 11]], decoded(path)[[count - 1, 0, 11]])


@pytest.mark.parametrize(
    ("colours", "yuv"),
    [
        ((1, 1), (80, 112, 198)),
        ((1, 2), (74, 110, 208)),
        ((6, 1), (91, 104, 198)),
        ((6, 2), (88, 101, 208)),
        ((2, 0), (91, 104, 198)),
    ],
    ids=["BT.709", "BT.709 full", "BT.601", "BT.601 full", "not stated"],
)
def test_colours_follow_the_matrix_and_range_that_the_video_states(tmp_path, colours, yuv):
    path = write_planes(tmp_path / "a.mp4", [yuv] * 2, colours=colours)
    np.testing.assert_allclose(frames_of(path)[1, 8, 8], [200, 40, 40], atol=3)


@pytest.mark.parametrize("encoding", ["h264", "av1"])
def test_a_clip_of_ours_keeps_its_colours_in_any_player(tmp_path, encoding):
    frames = np.broadcast_to(np.uint8([200, 40, 40]), (5, 65, 67, 3))
    (tmp_path / "a.mp4").write_bytes(
        mp4.encode_clip(ArrayField(frames), Codec(encoding, 20), 29.97)
    )
    assert video.read_header(tmp_path / "a.mp4", "video").encoding == encoding
    played = decoded(tmp_path / "a.mp4")
    assert played.shape == (5, 66, 68, 3)
    np.testing.assert_allclose(played[:, :65, :67], frames, atol=4)


def times_of(path):
    with av.open(str(path)) as container:
        return [frame.pts * frame.time_base for frame in container.decode(video=0)]


@pytest.mark.parametrize("fps", [15, Fraction(30000, 1001)])
def test_copied_packets_give_the_same_frames_at_exact_times(path, tmp_path, fps):
    frames, expected = frames_of(path), decoded(path)
    spans = [(start, stop) for start in range(0, 36, 7) for stop in (start + 3, FRAMES)]
    around = {span: mp4.Packets.around(frames.clip, *span) for span in spans}
    copies = [(span, p) for span, p in around.items() if p and p.frames == span[1] - span[0]]
    assert bool(copies) == frames.clip.index.can_be_cut
    if copies:
        mp4.write_mp4(tmp_path / "b.mp4", [packets for _, packets in copies], float(fps))
        wanted = np.concatenate([expected[slice(*span)] for span, _ in copies])
        np.testing.assert_array_equal(decoded(tmp_path / "b.mp4"), wanted)
        assert times_of(tmp_path / "b.mp4") == [i / Fraction(fps) for i in range(len(wanted))]


def test_frames_that_cannot_be_copied_are_encoded(tmp_path):
    frames = frames_of(write_video(tmp_path / "a.mp4", FRAMES, g=10, sc_threshold=0))
    parts = [mp4.packets_of(frames, *span, 30, "av1") for span in [(3, 9), (11, 20)]]
    assert [(p.is_copy, p.encoding, p.frames) for p in parts] == [
        (False, "av1", 6),
        (False, "av1", 9),
    ]
    assert parts[0].settings == parts[1].settings
    mp4.write_mp4(tmp_path / "b.mp4", parts, 30)
    assert list(frame_numbers(decoded(tmp_path / "b.mp4"))) == [*range(3, 9), *range(11, 20)]


def test_a_real_av1_video_is_cut_without_loss(real, tmp_path):
    frames = frames_of(next((real / "lerobot/v21-g1/videos").rglob("episode_000029.mp4")))
    packets = mp4.Packets.around(frames.clip, 100, 105)
    assert (packets.is_copy, packets.frames, packets.size) == (True, 5, (640, 480))
    mp4.write_mp4(tmp_path / "b.mp4", [packets], 30)
    np.testing.assert_array_equal(decoded(tmp_path / "b.mp4"), frames[100:105])


def test_the_header_lists_the_packets_that_ffmpeg_finds(path):
    clip = frames_of(path).clip
    (packets, is_key, _), plain = clips._demuxed(clip), plain_samples(clip.read, clip.stop)
    np.testing.assert_array_equal(plain.packets - [0, 0, plain.packets[:, 2].min()], packets)
    np.testing.assert_array_equal(plain.is_key, is_key)


def test_a_damaged_header_is_refused_or_read_but_never_crashes(tmp_path):
    whole = write_video(tmp_path / "a.mp4", 12, g=4).read_bytes()
    rng = np.random.default_rng(0)
    for number, place in enumerate(rng.integers(whole.index(b"moov"), len(whole), 150)):
        (path := tmp_path / f"{number}.mp4").write_bytes(
            whole[:place] + b"\xff" + whole[place + 1 :]
        )
        with suppress(DataError):
            assert frames_of(path)[:].dtype == np.uint8


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's policy")
def test_encoding_leaves_the_priority_as_it_was():
    """Only root may take real-time priority, but anyone may take a batch job's."""
    usual, done = os.sched_getscheduler(0), threading.Event()
    worker = threading.Thread(target=done.wait)
    with mp4.keeping_priority():
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        worker.start()
    policies = [os.sched_getscheduler(thread) for thread in (0, worker.native_id)]
    done.set()
    mp4.encode_clip(ArrayField(np.zeros((3, 64, 64, 3), np.uint8)), Codec("av1"), 30)
    assert [*policies, os.sched_getscheduler(0)] == [usual] * 3


def frames_in(path):
    header = video.read_header(path, path.name)
    return video.Frames(header, header.frames)


def write_with_pyav(path, pixels, encoder, pix_fmt, stamps):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(encoder, 30)
        context = stream.codec_context
        context.height, context.width = pixels.shape[1:3]
        context.pix_fmt = pix_fmt
        for image, stamp in zip(pixels, stamps, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


NOISE = np.random.default_rng(0).integers(0, 256, (7, 32, 48, 3), np.uint8)


def test_a_video_of_png_frames(tmp_path):
    frames = frames_in(write_with_pyav(tmp_path / "a.mp4", NOISE, "png", "rgb24", range(7)))
    np.testing.assert_array_equal(frames[:], NOISE)


@pytest.mark.parametrize("stamps", [range(7), range(3, 10), [0, 1, 2, 5, 6, 9, 10]])
def test_the_times_of_frames_are_those_that_ffmpeg_gives(tmp_path, stamps):
    path = write_with_pyav(tmp_path / "a.mp4", NOISE, "libx264", "yuv420p", stamps)
    with av.open(str(path)) as container:
        expected = [frame.time for frame in container.decode(video=0)]
    np.testing.assert_allclose(frames_in(path).times, expected, atol=1e-9)


@pytest.mark.parametrize("size", [(32, 48), (33, 47)])
def test_depth_codes_are_kept_exactly_and_their_packets_can_be_cut(tmp_path, size):
    codes = np.random.default_rng(0).integers(0, 4096, (7, *size, 1), np.uint16)
    mp4.write_mp4(tmp_path / "a.mp4", [mp4.packets_of(ArrayField(codes), 0, 7, 30, "hevc")], 30)
    frames = frames_in(tmp_path / "a.mp4")
    assert (frames.encoding, frames.video.pix_fmt, frames.dtype) == ("hevc", "gray12le", np.uint16)
    np.testing.assert_array_equal(frames[[5, 0, 3]], codes[[5, 0, 3]])
    mp4.write_mp4(tmp_path / "b.mp4", [mp4.Packets.around(frames.clip, 2, 6)] * 2, 30)
    np.testing.assert_array_equal(
        frames_in(tmp_path / "b.mp4")[:], np.tile(codes[2:6], (2, 1, 1, 1))
    )


def test_colour_as_hevc(tmp_path):
    grey = np.broadcast_to(np.arange(0, 210, 30, np.uint8)[:, None, None, None], (7, 32, 48, 3))
    mp4.write_mp4(tmp_path / "a.mp4", [mp4.packets_of(ArrayField(grey), 0, 7, 30, "hevc")], 30)
    np.testing.assert_allclose(frames_in(tmp_path / "a.mp4")[:].astype(int), grey, atol=6)
