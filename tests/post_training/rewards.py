"""Reward functions, as a user would write them."""

import math


def near_wanted_length(outputs, records):
    return [-abs(len(x) - record["wanted"]) for x, record in zip(outputs, records, strict=True)]


def length(outputs, records):
    return map(len, outputs)


def raises_for_five(outputs, records):
    return [1 / (record["wanted"] - 5) for record in records]


def nan_for_five(outputs, records):
    return [math.nan if record["wanted"] == 5 else 1 for record in records]


def none_for_five(outputs, records):
    return [None if record["wanted"] == 5 else 1 for record in records]


def one_number(outputs, records):
    return 1.0


def raises_for_many(outputs, records):
    assert len(outputs) < 3, "too many"
    return [0] * len(outputs)
