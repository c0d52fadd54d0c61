"""Batches for a trainer, straight from a file, and the same transform at evaluation.

It needs NumPy only, and works as it is in a PyTorch `DataLoader`. See docs/training.md.
"""

from offlinekit.training.buffer import ReplayBuffer
from offlinekit.training.goals import Goal
from offlinekit.training.mixed import MixedSampler
from offlinekit.training.normalizer import Normalizer, normalized_score
from offlinekit.training.pairs import Pairs
from offlinekit.training.samplers import (
    DiceSampler,
    PrioritizedSampler,
    UniformSampler,
    WeightedSampler,
)
from offlinekit.training.sum_tree import SumTree
from offlinekit.training.transitions import Transitions
from offlinekit.training.windows import Windows

__all__ = [
    "DiceSampler",
    "Goal",
    "MixedSampler",
    "Normalizer",
    "Pairs",
    "PrioritizedSampler",
    "ReplayBuffer",
    "SumTree",
    "Transitions",
    "UniformSampler",
    "WeightedSampler",
    "Windows",
    "normalized_score",
]
