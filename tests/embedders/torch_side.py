"""Runs in a Python that has sentence-transformers, and answers one request on each line."""

import json
import sys

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base import modules as base_modules
from sentence_transformers.sentence_transformer import modules


def save(source, folder, pooling, head=(), max_length=None, **settings):
    """An embedder on the encoder of `source`. `head` has None for Normalize, or Dense's options."""
    torch.manual_seed(0)
    encoder = base_modules.Transformer(source, max_seq_length=max_length)
    parts = [encoder, modules.Pooling(encoder.get_embedding_dimension(), **pooling)]
    size = parts[1].get_embedding_dimension()
    for options in head:
        if options is None:
            parts.append(base_modules.Normalize())
            continue
        activation = getattr(torch.nn, options.pop("activation"))()
        parts.append(base_modules.Dense(size, activation_function=activation, **options))
        size = options["out_features"]
    SentenceTransformer(modules=parts, device="cpu", **settings).save(
        folder, create_model_card=False
    )


def encode(folder, texts, method="encode"):
    return getattr(SentenceTransformer(folder, device="cpu"), method)(texts).tolist()


def listed(value):
    return [value] if isinstance(value, str) else value


def train(model, loss, steps, rate):
    """The loss before each AdamW step."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate, weight_decay=0), []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def contrastive(folder, records, prefixes, max_length, temperature, steps, rate):
    model = SentenceTransformer(folder, device="cpu").eval()
    model.max_seq_length = max_length
    documents = [x["target"] for x in records] + [
        y for x in records for y in listed(x["negatives"])
    ]
    own = {(x["input"], x["target"]) for x in records}
    is_masked = torch.tensor([[(x["input"], text) in own for text in documents] for x in records])
    is_masked.fill_diagonal_(False)

    def vectors(texts, prefix):
        return model(model.preprocess(texts, prompt=prefix))["sentence_embedding"]

    def loss():
        queries = vectors([x["input"] for x in records], prefixes[0])
        cosines = torch.cosine_similarity(queries[:, None], vectors(documents, prefixes[1]), dim=-1)
        scores = (cosines / temperature).masked_fill(is_masked, -torch.inf)
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(records)))

    return train(model, loss, steps, rate)


def monot5_scores(model, tokenizer, query, documents):
    texts = [f"Query: {query} Document: {document} Relevant:" for document in documents]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    starts = torch.zeros(len(texts), 1, dtype=torch.long)
    logits = model(**inputs, decoder_input_ids=starts).logits[:, 0]
    true, false = (tokenizer(word)["input_ids"][0] for word in ("true", "false"))
    return logits[:, true] - logits[:, false]


def load_t5(folder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def monot5(folder, query, documents):
    return monot5_scores(*load_t5(folder), query, documents).tolist()


def rerank(folder, records, steps, rate):
    model, tokenizer = load_t5(folder)

    def loss_of(record):
        negatives = [x for x in listed(record["negatives"]) if x != record["target"]]
        scores = monot5_scores(model, tokenizer, record["input"], [record["target"], *negatives])
        return -scores.log_softmax(0)[0]

    return train(model, lambda: torch.stack(list(map(loss_of, records))).mean(), steps, rate)


if __name__ == "__main__":
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print("answer:", json.dumps(globals()[name](**arguments)), flush=True)
