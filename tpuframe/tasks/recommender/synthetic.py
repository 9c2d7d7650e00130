"""Made-up clicks with a known structure, so that the bundled config needs no download."""

from collections.abc import Iterator, Sequence

import numpy as np

from tpuframe.data import Record
from tpuframe.errors import DataError, suggestion

SIZES = {"builtin:clicks": 30_000, "builtin:clicks_eval": 4_000}
FIELDS = ("user", "item", "history", "price", "label")
_USERS, _ITEMS, _TASTES, _LONGEST_HISTORY = 200, 300, 4, 8


def read_clicks(name: str, fields: Sequence[str]) -> Iterator[Record]:
    """Users click cheap, popular items that suit their taste, as the items in their history do."""
    if name not in SIZES:
        raise DataError(f"a recommender has no {name}; choose {' or '.join(SIZES)}")
    for field in fields:
        if field not in FIELDS:
            known = f"only {', '.join(FIELDS)}.{suggestion(field, FIELDS)}"
            remedy = "With data of your own, set data.eval to a file or to null."
            raise DataError(f"{name} has no field {field!r}, {known} {remedy}")
    world = np.random.default_rng(0)
    affinity = world.normal(size=(_USERS, _TASTES)) @ world.normal(size=(_TASTES, _ITEMS))
    popularity = world.normal(size=_ITEMS)
    favourites = np.argsort(-affinity)[:, : _ITEMS // 10]

    count = SIZES[name]
    rng = np.random.default_rng(count)
    users, items = rng.integers(_USERS, size=count), rng.integers(_ITEMS, size=count)
    prices = rng.uniform(1, 20, count)
    logits = affinity[users, items] + popularity[items] - (prices - 10) / 6
    labels = rng.logistic(size=count) < logits
    picks = rng.integers(favourites.shape[1], size=(count, _LONGEST_HISTORY))
    histories = favourites[users[:, None], picks].tolist()
    lengths = rng.integers(_LONGEST_HISTORY + 1, size=count)
    histories = [history[:length] for history, length in zip(histories, lengths, strict=True)]
    columns = users.tolist(), items.tolist(), histories, prices.tolist(), labels.tolist()
    for number, values in enumerate(zip(*columns, strict=True), start=1):
        record = Record(zip(FIELDS, values, strict=True), f"{name}, record {number}")
        record.own = dict(record)
        yield record
