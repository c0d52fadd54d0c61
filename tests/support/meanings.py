"""States what only a reader could, for tests of the stages."""

from offlinekit.fields import views


def described(dataset, path, **changes):
    return dataset.with_rows({path: views.described(dataset[path], **changes)})


def with_spaces(dataset, spaces):
    for path, space in spaces.items():
        dataset = described(dataset, path, space=space)
    return dataset
