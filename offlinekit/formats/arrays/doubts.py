"""What to say where the data leaves several readings, and they give different arrays."""

from typing import Any

from offlinekit.base.messages import DataError, Message, Setting


class Reading:
    """One way to read a source: `Reading("they are steps", filled_rows=1000)`.

    Args:
        condition: When it is the right one, in words that follow "If".
        options: The reading options that choose it.
    """

    def __init__(self, condition: str, **options: Any) -> None:
        self.condition, self.options = condition, options

    @property
    def advice(self) -> str:
        settings = [Setting(name, value) for name, value in self.options.items()]
        return f"If {self.condition}, use " + Message(" ").join(settings) + "."


class DoubtError(DataError):
    """A source can be read in several ways. The message gives the options for each.

    Args:
        where: How messages refer to the source.
        fact: What was seen in it, with no full stop.
        readings: What that may mean, the likeliest first.
    """

    def __init__(self, where: str, fact: str, *readings: Reading) -> None:
        advice = Message(" ").join(reading.advice for reading in readings)
        super().__init__("{where}: {fact}.\n{advice}", where=where, fact=fact, advice=advice)
        self.where, self.fact, self.readings = where, fact, readings

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.where, self.fact, *self.readings)
