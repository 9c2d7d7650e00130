"""An objective with a field that is a number, and features that are not tokens."""

import numpy as np

from tpuframe.objectives import FeatureGroup, Field, Objective, Ragged


class Weighted(Objective):
    fields = (Field("input", "input"), Field("target", "target"), Field("weight", "number"))

    def feature_groups(self, input_length, target_length):
        return (
            FeatureGroup("input_segment_ids", input_length, ("input_ids",)),
            FeatureGroup(
                "decoder_segment_ids", target_length, ("target_ids",), ("sizes",), ("weights",)
            ),
        )

    def features(self, examples, framing):
        targets = examples["target"]
        return {
            "input_ids": examples["input"],
            "target_ids": targets,
            "sizes": targets.filled_with(targets.lengths),
            "weights": targets.filled_with(examples["weight"].values),
        }


class Forgetful(Weighted):
    def features(self, examples, framing):
        return {"input_ids": examples["input"]}


class Uneven(Weighted):
    def features(self, examples, framing):
        return super().features(examples, framing) | {"weights": examples["weight"]}


class Overlong(Weighted):
    def features(self, examples, framing):
        count = len(examples["input"])
        inputs = Ragged.from_lengths(np.ones(99 * count, np.int32), [99] * count)
        return super().features(examples, framing) | {"input_ids": inputs}


class Untyped(Objective):
    fields = ("input", "target")
