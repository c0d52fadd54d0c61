"""States what only a reader could, for tests of the stages."""

from offlinekit.fields import views

# What makes a flat file one of D4RL's own datasets, whatever its name.
D4RL_MARK = {"metadata/algorithm": "SAC"}


def described(dataset, path, **changes):
    return dataset.with_rows({path: views.described(dataset[path], **changes)})


def with_spaces(dataset, spaces):
    for path, space in spaces.items():
        dataset = described(dataset, path, space=space)
    return dataset
