"""Mask the episodes in which check finds nothing wrong."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, log
from offlinekit.base.options import Option
from offlinekit.checks import findings_in
from offlinekit.checks.ends import is_flat
from offlinekit.checks.finding import CODES, Code, episodes_text, spoils_episodes
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import counts_in_figures
from offlinekit.dataset.take import part_of
from offlinekit.fields import paths
from offlinekit.stages.mask import with_masks
from offlinekit.stages.select import Chosen
from offlinekit.stages.stage import stage


@stage
def clean(
    dataset: Dataset,
    /,
    *,
    name: Annotated[str, Option("NAME")] = "clean",
    ignore: Annotated[Sequence[Code], Option("CODE")] = (),
) -> Dataset:
    """Add a mask of the episodes in which check finds nothing wrong.

    No row changes, and a mask of the same name is replaced. An episode is left out of the mask for
    a fault of its steps, such as NaN, a black camera or a spike, and not for one of its flags.

    Args:
        dataset: A dataset, a path or an id.
        name: The name of the mask.
        ignore: Keep the episodes whose only findings have these codes.

    Examples:
        offlinekit clean demos.hdf5 -o masked.hdf5 --thin
        offlinekit clean demos.hdf5 -o masked.hdf5 --ignore short-episode --ignore time-gap
    """
    paths.require_plain_name(name, "mask")
    ignored = [*ignore, *(code for code in CODES if not spoils_episodes(code))]
    # The training side is judged by itself, so that what is held out has no say in what is usual.
    is_trained = counts_in_figures(dataset)
    judged = [(np.flatnonzero(is_trained), is_trained)]
    if not is_trained.all():
        judged.append((np.arange(dataset.episodes), ~is_trained))
    is_guessed = np.array(list(map(is_flat, dataset.manifest.sources)))[dataset.columns["source"]]
    is_clean, codes = np.ones(dataset.episodes, bool), []
    for peers, is_judged in judged:
        among = dataset if len(peers) == dataset.episodes else part_of(dataset, peers)
        for finding in findings_in(among, ignored):
            episodes = peers[finding.episodes]
            episodes = episodes[is_judged[episodes]]
            if finding.code == "state-jump":
                # A jump is a guess, which does not outweigh the episodes that a source states.
                episodes = episodes[is_guessed[episodes]]
            if len(episodes):
                is_clean[episodes] = False
                codes.append(finding.code)
                fault = " of ".join(filter(None, (finding.code, finding.field)))
                log.info(f"Not clean, for {fault}: {episodes_text(dataset, episodes)}.")
    if not is_clean.any():
        raise DataError(
            f"{dataset.name}: no episode is clean; they have {listing(dict.fromkeys(codes))}. "
            "See those findings with `check`, and pass any that you accept to "
            + Setting("ignore")
            + "."
        )
    return with_masks(dataset, {name: is_clean}, Chosen(is_clean, by_step=False))
