"""The input pipeline, from a record in a file to a training batch.

1. `records` reads files of any format into records, which are dicts of text by field name.
2. `corpus` fills the `templates` from each record and tokenises the result. It cuts the data into
   numbered blocks that can be read in any order, from memory or from the files.
3. `streams` reads a few shuffled blocks at a time, which it calls a window. For each window:
   - `examples` truncates the texts, adds the prefix and EOS (`framing`), and runs the objective's
     `converter`, which gives each example its named `features`;
   - `packing` lays the examples out in rows, one to a row or several end to end.
4. `loader.TrainingBatches` draws a stream for each row of a batch, and pads the rows.
5. If the run does not pack, `repacking` removes most of that padding, using one of a few `shapes`.

`evaluation.EvalBatches` takes held-out data through the same steps, in order and only once.

Names load on first use, so that reading a config imports nothing heavy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
