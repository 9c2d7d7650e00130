"""Generation and scoring, for any model that follows `decoding.Generative`.

`tpuframe generate` goes from `cli/generate.py` to `TextJobs.generate` in `tasks/text/jobs.py`. That
tokenises the inputs, has a `TextGenerator` call `inference.generate`, and turns the resulting ids
back into text. `inference.generate` goes through:

1. `placement`: copies the weights to where decoding reads them fastest.
2. `batching`: sorts the inputs by length and pads them to a few shapes, so that little is compiled.
3. `decode_loop`: encodes each batch, then decodes one token a step with continuous batching.
4. The model's `decode_next`: computes a step's logits, with `layers.decoding` and the KV cache.
5. `search` and `logits`: choose the next token, greedily, by sampling or by beam search.

`decoding` holds the settings, `scoring` runs the model on outputs that are given, and `lowering`
builds the same loop for `tpuframe plan`.

In the shapes of arrays, `batch` or `rows` counts inputs. `hypotheses` counts the outputs that are
decoded side by side for one input: the beams of a beam search, and otherwise 1.
"""
