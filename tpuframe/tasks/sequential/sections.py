"""The `data` section of a sequential recommender's config. docs/recommender.md has every key."""

from collections.abc import Iterator
from dataclasses import dataclass

from tpuframe.config import Problem
from tpuframe.tasks.recommender.files import DataFiles


@dataclass(frozen=True)
class EventDataConfig(DataFiles):
    user_field: str = "user"
    item_field: str = "item"
    time_field: str = "time"
    time_format: str | None = None
    """For `strptime`, where dates have an unusual or an ambiguous form."""

    @property
    def fields(self) -> list[str]:
        return [self.user_field, self.item_field, self.time_field]

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if len(set(self.fields)) < 3:
            yield "item_field", "data.user_field, it and data.time_field must be three fields."
