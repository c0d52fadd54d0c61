"""The peers of `rlds.py`, each run by a Python that has its library. They print their seconds.

python benchmarks/rlds_peers.py iterate FOLDER         # Then the steps, and the sum of the actions.
python benchmarks/rlds_peers.py lerobot FOLDER FILE
"""

import sys
import time


def iterate(folder):
    """Each episode's steps come as one batch, which is the fastest way to decode them all."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(folder)
    start, steps, total = time.perf_counter(), 0, 0.0
    episodes = builder.as_dataset("train").map(
        lambda episode: episode["steps"].batch(1 << 14).get_single_element(), tf.data.AUTOTUNE
    )
    for episode in episodes.as_numpy_iterator():
        steps, total = steps + len(episode["action"]), total + episode["action"].sum(dtype=float)
    print(time.perf_counter() - start, steps, total)


def lerobot(folder, source):
    from lerobot_frames import write

    start = time.perf_counter()
    write(folder, source)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    {"iterate": iterate, "lerobot": lerobot}[sys.argv[1]](*sys.argv[2:])
