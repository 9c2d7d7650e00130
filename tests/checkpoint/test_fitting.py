import types

import jax
import numpy as np

from tpuframe.checkpoint.fitting import MODEL_PREFIX, Misfit, Wanted


def test_only_a_table_may_be_stored_in_another_shape():
    saved = {"model.same": [2], "model.wider": [3], "model.table": [8], "model.old": [], "step": []}
    manifest = {"arrays": {name: {"shape": shape} for name, shape in saved.items()}}
    table = types.SimpleNamespace(relayout=None)
    targets = dict.fromkeys(["same", "wider", "table", "new"], jax.ShapeDtypeStruct((2,), np.int32))
    wanted = Wanted.of_model(targets, {"table": table, "new": table})
    assert wanted.misfits(manifest) == [
        Misfit("model.wider", saved=(3,), wanted=(2,)),
        Misfit("model.new", saved=None, wanted=(2,)),
    ]
    assert wanted.left_over(manifest, MODEL_PREFIX) == [Misfit("model.old", (), None)]
    assert [misfit.name for misfit in wanted.left_over(manifest)] == ["model.old", "step"]
