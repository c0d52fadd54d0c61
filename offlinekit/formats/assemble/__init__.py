"""Makes datasets of arrays whose names and episodes are known. Nothing here guesses.

A format that stores each episode apart describes its `Episodes`, and calls `assemble`. One whose
episodes lie end to end gives its arrays and their `Cuts` to `flat.assemble_flat`.
"""

from offlinekit.formats.assemble.episodes import ArrayEpisode, Episode, Episodes, IncompleteError
from offlinekit.formats.assemble.episodic import assemble

__all__ = ["ArrayEpisode", "Episode", "Episodes", "IncompleteError", "assemble"]
