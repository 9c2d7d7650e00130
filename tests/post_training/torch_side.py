"""The three losses in plain PyTorch, one example at a time, with steps of gradient descent.

    python torch_side.py REQUESTS.json

It writes each request's losses, and its trained model, under the request's name.
"""

import json
import pathlib
import sys

import torch
import transformers


def load(folder):
    return transformers.T5ForConditionalGeneration.from_pretrained(folder).eval()


def ids(text):
    return [byte + 3 for byte in text.encode()] + [1]


def logits(model, text, output):
    shifted = torch.tensor([[0, *output[:-1]]])
    return model(torch.tensor([ids(text)]), decoder_input_ids=shifted).logits[0]


def log_probs(model, text, output, temperature=1.0):
    every = (logits(model, text, output) / temperature).log_softmax(-1)
    return every[range(len(output)), output]


def distill(model, teacher, records, samples):
    temperature, weight, losses = 2, 0.75, []
    for record in records:
        text, target = record["input"], ids(record["target"])
        student, taught = (
            torch.distributions.Categorical(logits=logits(x, text, target) / temperature)
            for x in (model, teacher)
        )
        divergence = torch.distributions.kl_divergence(taught, student)
        cross_entropy = -log_probs(model, text, target)
        losses.append(weight * temperature**2 * divergence + (1 - weight) * cross_entropy)
    loss = torch.cat(losses).mean()
    return loss, loss


def dpo(model, reference, records, samples):
    beta, sft_weight, losses, cross_entropies = 0.3, 0.2, [], []
    for record in records:
        text, chosen, rejected = record["input"], ids(record["target"]), ids(record["rejected"])
        margin, at_start = (
            log_probs(x, text, chosen).sum() - log_probs(x, text, rejected).sum()
            for x in (model, reference)
        )
        losses.append(-torch.nn.functional.logsigmoid(beta * (margin - at_start)))
        cross_entropies.append(-log_probs(model, text, chosen).mean())
    loss = torch.stack(losses).mean()
    return loss, loss + sft_weight * torch.stack(cross_entropies).mean()


def grpo(model, reference, records, samples):
    kl_weight, temperature, losses = 0.5, 0.8, []
    rewards = torch.tensor([group["rewards"] for group in samples])
    centred = rewards - rewards.mean(1, keepdim=True)
    for group, advantages in zip(samples, centred / centred.square().mean().sqrt(), strict=True):
        for output, advantage in zip(group["outputs"], advantages, strict=True):
            own, at_start = (
                log_probs(x, group["input"], output, temperature) for x in (model, reference)
            )
            divergence = (at_start - own).exp() - (at_start - own) - 1
            losses.append((kl_weight * divergence - advantage * own).sum())
    loss = torch.stack(losses).mean()
    return loss, loss


def main():
    torch.set_num_threads(1)
    for name, request in json.loads(pathlib.Path(sys.argv[1]).read_text()).items():
        model, frozen = load("student"), load(request["frozen"]).requires_grad_(False)
        optimizer, losses = torch.optim.SGD(model.parameters(), request["learning_rate"]), []
        for samples in request["samples"]:
            loss, total = globals()[request["method"]](model, frozen, request["records"], samples)
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
            losses.append(loss.item())
        model.save_pretrained(name)
        pathlib.Path(name, "losses.json").write_text(json.dumps(losses))


main()
