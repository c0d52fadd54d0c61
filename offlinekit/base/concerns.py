"""Every warning that offlinekit can give, with why it is no refusal.

A warning stands beside a result that is right. Where the result could be wrong, give the right
one or refuse. `messages.warn` takes one of these names, and a test that expects a warning names it.
"""

CONCERNS = {
    # A source contradicts itself. Its arrays are believed, but something may be missing from it.
    "absent-demos": "A robomimic filter key lists demos that the file does not have.",
    "lerobot-lengths": "LeRobot's list of episodes gives other lengths than its tables have.",
    "rlds-shard-length": "An RLDS shard has more episodes than its folder counts. All are read.",
    "uncounted-episodes": "A Minari dataset has more episodes than it counts. All are read.",
    "unfitting-space": "A Minari space does not fit the rows that it describes, and is left out.",
    "wrong-num-samples": "A demo's num_samples is not the length of its arrays.",
    "wrong-total": "A robomimic file's total is not the sum of its demos.",
    "zarr-unfinished-episode": "A replay buffer has rows past its last episode's end.",
    # The values are read as they are stored. Only the user knows whether they are what was meant.
    "droid-no-instruction": "The file of instructions has none for some episodes.",
    "droid-skewed-rotations": "DROID's own script made 6D rotations of angles in the wrong order.",
    "empty-cells": "A table has empty cells, which are NaN.",
    "not-finite-values": "Figures were taken of a field with NaN or infinity, and leave those out.",
    "outdated-sum": "A D4RL file that is known to have been replaced has another checksum.",
    # Something that is not trained on is left out, by name.
    "array-left-out": "A value in a NumPy or pickle file makes no array.",
    "attribute-left-out": "An HDF5 attribute is neither a number nor text.",
    "ignored-files": "A folder has a file of arrays that holds no episode.",
    "join-leaves-out-extras": "Not all the inputs that are joined have an info alike.",
    "left-out-extra": "An info or other extra makes no array, or is not in every episode.",
    "odd-filter-key": "An array among robomimic's filter keys is no list of demos.",
    # The user asked for this, and may not have seen what follows from it.
    "clip-not-undone": "An inverse cannot bring back what a clip cut off.",
    "discrete-actions-renumbered": "An edit makes other choices of discrete actions.",
    "episodes-give-no-window": "Without padding, some episodes are shorter than a window.",
    "expert-is-a-mixture": "An input that is given as expert keeps its offline episodes marked so.",
    "final-values-lost": "A new field has no value after an episode's last step.",
    "inverse-of-other-statistics": "An inverse uses other figures than the normalization did.",
    "join-lacks-final-values": "Only some parts of a joined field have final values.",
    "mostly-single-steps": "An option reaches along episodes, of which most are single steps.",
    "much-padding": "Padding episodes to one length makes an export many times as large.",
    "nothing-changed": "The function of `apply` changed nothing.",
    "skipped-episodes": "Episodes that cannot be read were left out.",
    # The output is whole, but another program cannot make full use of it.
    "minari-id": "Minari will not list an export whose id is not its path.",
    "per-source-figures": "One mean and std cannot repeat a normalization that differs by source.",
    "several-environments": "robomimic has a place for only one of the sources' environments.",
    # Something around offlinekit is out of order, and the work can do without it.
    "broken-plug-in": "A plug-in does not load, or cannot tell its own format.",
    "earlier-copy": "A server is not reached, so the copy from an earlier run is read.",
    "minari-part": "A dataset that a Minari dataset was combined from cannot be downloaded.",
    "report-without-video": "A report shows frames, as no video can be encoded.",
}
