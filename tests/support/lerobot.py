"""Small robot datasets, in memory and as LeRobot records them. Frames show their own numbers."""

import io
import json
from itertools import pairwise

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import offlinekit
from tests.support.droid import picture, write_video

TASKS = ("open the drawer", "ferme le tiroir, s'il te plaît")
CAMERA = "observations/images/top"


def robot_dataset(lengths=(6, 4, 8), **others):
    """At row i, the state is (i, -i), the action is i / 8, and the camera shows i."""
    episodes, first = [], 0
    for number, length in enumerate(lengths):
        rows = first + np.arange(length)
        episode = {
            "observations/state": np.stack([rows, -rows], axis=1).astype(np.float32),
            CAMERA: np.array([picture(row, size=(96, 64)) for row in rows]),
            "actions": rows[:, None] / np.array([8, 16, 32]),
            "language": TASKS[number % 2],
        }
        episodes.append(episode | {path: make(rows) for path, make in others.items()})
        first += length
    return offlinekit.from_episodes(episodes, fps=10)


def info_of(folder):
    return json.loads((folder / "meta/info.json").read_text())


def change_info(folder, **changes):
    (folder / "meta/info.json").write_text(json.dumps(info_of(folder) | changes))


def change_tables(folder, change, pattern="data/*/*.parquet"):
    for file in folder.glob(pattern):
        pq.write_table(change(pq.read_table(file)), file, row_group_size=5)


def with_columns(folder, **makers):
    """Add or replace columns, each made from the rows' numbers. Underscores stand for dots."""

    def change(table):
        rows = table["index"].to_numpy()
        made = {key.replace("__", "."): make(rows) for key, make in makers.items()}
        return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **made})

    change_tables(folder, change)


def declare(folder, key, **entry):
    features = info_of(folder)["features"]
    change_info(folder, features=features | {key: features.get(key, {}) | entry})


TOP, DEPTH = "observation.images.top", "observation.images.depth"
DEPTH_FACTS = {"video.codec": "hevc", "video.pix_fmt": "gray12le", "video.channels": 1}
DEPTH_FACTS |= {"is_depth_map": True, "depth_unit": "mm", "video.use_log": True}
DEPTH_FACTS |= {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5}


def depth_millimetres(frames):
    """What frame i of a recording's depth shows: the code 100 + 150 i, on LeRobot's usual scale."""
    return np.rint(3510 * (13.5 / 3.51) ** ((100 + 150 * np.asarray(frames)) / 4095) - 3500)


def depth_clip(numbers):
    with av.open(clip := io.BytesIO(), "w", format="mp4") as file:
        settings = "lossless=1:keyint=2:log-level=none:pools=none:frame-threads=1"
        stream = file.add_stream("libx265", 10, {"x265-params": settings})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 64, 48, "gray12le"
        for number in numbers:
            frame = av.VideoFrame(64, 48, "gray12le")
            codes = np.full(frame.planes[0].buffer_size // 2, 100 + 150 * number, "<u2")
            frame.planes[0].update(codes.tobytes())
            file.mux(stream.encode(frame))
        for packet in stream.encode():
            if len(numbers) <= 2:  # x265 leaves it unset.
                packet.dts = packet.pts
            file.mux(packet)
    return av.open(io.BytesIO(clip.getvalue()))


def write_depth_video(path, starts):
    """As LeRobot does, encode each episode with open groups of frames, and lay them end to end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file, depth_clip([0]) as template:
        stream = file.add_stream_from_template(template.streams.video[0])
        for start, stop in pairwise(starts.tolist()):
            with depth_clip(range(start, stop)) as clip:
                for packet in filter(bytes, clip.demux(video=0)):
                    packet.pts += start * packet.duration
                    packet.dts += start * packet.duration
                    packet.stream = stream
                    file.mux(packet)


def write_recording(folder, lengths=(6, 4, 8), *, frames_per_row=1, depth=False):
    """Write version 3.0 at 10 steps a second, in one table and one H.264 video, and return it.

    At row i the state is (i, -i). The tasks are listed in the other order than they first come in.
    """
    steps, starts = sum(lengths), np.cumsum([0, *lengths])
    rows, episodes = np.arange(steps), np.repeat(range(len(lengths)), lengths)
    state = np.stack([rows, -rows], axis=1).astype(np.float32)
    table = {
        "action": pa.FixedSizeListArray.from_arrays((state + 0.5).ravel(), 2),
        "observation.state": pa.FixedSizeListArray.from_arrays(state.ravel(), 2),
        "timestamp": ((rows - starts[episodes]) / 10).astype(np.float32),
        "frame_index": rows - starts[episodes],
        "episode_index": episodes,
        "index": rows,
        "task_index": 1 - episodes % 2,
    }
    motors = {"dtype": "float32", "shape": [2], "names": ["pan.pos", "grip.pos"]}
    features = {"action": motors, "observation.state": motors}
    rate = 10 * frames_per_row
    facts = {"video.height": 48, "video.width": 64, "video.codec": "h264", "video.g": 2}
    facts |= {"video.pix_fmt": "yuv420p", "video.fps": rate, "video.channels": 3}
    facts |= {"has_audio": False, "video.crf": 18, "is_depth_map": False}
    camera = {"dtype": "video", "names": ["height", "width", "channels"]}
    features[TOP] = camera | {"shape": [48, 64, 3], "info": facts}
    video = folder / f"videos/{TOP}/chunk-000/file-000.mp4"
    write_video(video, steps * frames_per_row, rate=rate, g=2, bf=0, sc_threshold=0)
    if depth:
        features[DEPTH] = camera | {"shape": [48, 64, 1], "info": facts | DEPTH_FACTS}
        write_depth_video(folder / f"videos/{DEPTH}/chunk-000/file-000.mp4", starts)
    for key in list(table)[2:]:
        features[key] = {"dtype": table[key].dtype.name, "shape": [1], "names": None}

    listed = []
    for number, length in enumerate(lengths):
        record = {"episode_index": number, "tasks": [TASKS[number % 2]], "length": length}
        record |= {"data/chunk_index": 0, "data/file_index": 0}
        for key in [TOP, DEPTH] if depth else [TOP]:
            record |= {f"videos/{key}/chunk_index": 0, f"videos/{key}/file_index": 0}
            record[f"videos/{key}/from_timestamp"] = starts[number] / 10
            record[f"videos/{key}/to_timestamp"] = starts[number + 1] / 10
        listed.append(record)
    for name, content in {
        "data/chunk-000/file-000.parquet": pa.table(table),
        "meta/episodes/chunk-000/file-000.parquet": pa.Table.from_pylist(listed),
        "meta/tasks.parquet": pa.table({"task_index": [0, 1], "task": TASKS[::-1]}),
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(content, folder / name)
    info = {"codebase_version": "v3.0", "robot_type": "so101", "fps": 10, "features": features}
    info["splits"] = {"train": f"0:{len(lengths)}"}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def packets_in(folder, key=TOP):
    """Return the bytes of every packet of a camera, in order."""
    found = []
    for path in sorted(path for path in folder.rglob("*.mp4") if key in path.parts):
        with av.open(str(path)) as file:
            found += [bytes(packet) for packet in file.demux(video=0) if packet.size]
    return found
