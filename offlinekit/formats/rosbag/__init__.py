"""ROS 1 and ROS 2 bags, and MCAP files. No ROS is needed."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.format import Format, Probe
from offlinekit.formats.rosbag.layout import bags_in
from offlinekit.formats.streams.options import StreamOptions


def detect(probe: Probe[StreamOptions]) -> bool:
    return not probe.head.startswith(b"version https://git-lfs") and bool(bags_in(probe.path))


def read(probe: Probe[StreamOptions]) -> Dataset:
    from offlinekit.formats.rosbag import reader

    return reader.read(probe)


FORMAT = Format("rosbag", detect=detect, read=read, options=StreamOptions, tried=80)
