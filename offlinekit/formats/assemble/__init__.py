"""Formats that store each episode apart: as a group, a file or a folder.

Such a format describes its `Episodes`, and `assemble` makes a dataset of them.
"""

from offlinekit.formats.assemble.episodes import ArrayEpisode, Episode, Episodes, IncompleteError
from offlinekit.formats.assemble.episodic import assemble

__all__ = ["ArrayEpisode", "Episode", "Episodes", "IncompleteError", "assemble"]
