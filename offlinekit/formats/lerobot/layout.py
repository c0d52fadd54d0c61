"""The names of a LeRobot dataset's files and columns."""

import re

INFO_FILE = "meta/info.json"
MODALITY_FILE = "meta/modality.json"
# In exports of version 0.1, which have no record: each field's path and meaning.
OUR_FILE = "meta/offlinekit.json"
V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
V3_EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
# Files are kept in folders, called chunks, of this many.
CHUNK_SIZE = 1000

STATE, ACTION = "observation.state", "action"
DONE, TRUNCATED = "next.done", "next.truncated"
# The columns that say where a row is. They follow from the data, so they are never carried.
POSITIONS = ("frame_index", "episode_index", "index")

# Our field for the instruction of each step, where that changes within an episode.
STEP_LANGUAGE = "infos/language"
# Exports of version 0.1 list an episode mask under this prefix in each episode's record.
MASKS = "masks/"
# Keys of an episode's record that are LeRobot's own, rather than values of the episode.
OWN_RECORD_KEY = re.compile(
    r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|meta|stats)/.*"
)
