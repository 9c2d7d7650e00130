"""`data.unnest`: makes one record of each item of a nested list."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tpuframe.data.records.record import BadRecord, first_step, missing_field


class Item(NamedTuple):
    """One item, together with what the objects around it hold."""

    #: Its own fields, and its parents' other fields. A parent's field whose name a child also has
    #: is called `parent_NAME`.
    fields: dict[str, Any]
    #: For each list on the path, the item of it that leads here, under the list's name.
    steps: dict[str, Any]
    #: The path with each list's index, as in "data.0.qas.3".
    place: str


def unnest(values: Mapping[str, Any], path: str) -> list[Item]:
    """The items at the end of a dotted path, through every list on the way."""
    return list(_items(Item({}, {}, ""), values, path))


def _items(above: Item, values: Mapping[str, Any], path: str) -> Iterator[Item]:
    names = list(values)
    if (step := first_step(path, names)) is None:
        cause = missing_field(path.partition(".")[0], names, "data.unnest")
        raise BadRecord(f"{cause}, or set it to null for records that are not nested")
    name, rest = names[step[0]], step[1]
    fields = _overlaid(above.fields, {key: x for key, x in values.items() if key != name})
    place = f"{above.place}.{name}".removeprefix(".")
    for index, child in _children(values[name], place, is_last=not rest):
        item = Item(fields, above.steps | {name: child}, place + index)
        if not rest:
            own = child if isinstance(child, Mapping) else {name: child}
            yield item._replace(fields=_overlaid(fields, own))
        elif isinstance(child, Mapping):
            yield from _items(item, child, rest)
        else:
            raise BadRecord(f"data.unnest: {item.place!r} is no object, so it has no {rest!r}")


def _children(value: Any, place: str, *, is_last: bool) -> list[tuple[str, Any]]:
    """The items of a list, each with its index as a step of a path."""
    if isinstance(value, Mapping) and value:
        lengths = {len(x) if isinstance(x, list) else None for x in value.values()}
        if not is_last:
            return [("", value)]
        if len(lengths) == 1 and None not in lengths:
            # `datasets` stores a list of objects as an object of lists.
            rows = zip(*value.values(), strict=True)
            value = [dict(zip(value, row, strict=True)) for row in rows]
    if not isinstance(value, list | tuple):
        raise BadRecord(f"data.unnest: {place!r} is not a list")
    return [(f".{index}", child) for index, child in enumerate(value)]


def _overlaid(parent: dict[str, Any], child: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in parent.items() if name not in child}
    for name in filter(child.__contains__, parent):
        kept = name
        while kept in fields or kept in child:
            kept = f"parent_{kept}"
        fields[kept] = parent[name]
    return fields | dict(child)
