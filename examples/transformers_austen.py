"""Give a pretrained language model a tree head, and fine-tune it on Jane Austen beside the original.

The head has a row for each stick, not each word, so it cannot stay tied to the embeddings: it learns from nothing,
first on the frozen body's features. Then both models get the same steps of fine-tuning.
"""

import argparse
import copy
import gzip
import time
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchstick as ts
from torchstick import huggingface

LENGTH, BATCH = 128, 4


@torch.no_grad()
def perplexity(model: nn.Module, blocks: Tensor) -> float:
    losses = [model.eval()(input_ids=batch, labels=batch).loss for batch in blocks.split(BATCH)]
    return torch.stack(losses).mean().exp().item()


def train_head(head: nn.Module, features: Tensor, targets: Tensor, epochs: int) -> None:
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(targets)).split(4096)]
    optimizer = torch.optim.AdamW([head.weight], 2e-3, weight_decay=3.0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        head.zero_grad()
        head(features[rows], targets[rows]).backward()
        optimizer.step()
        schedule.step()


def fine_tune(model: nn.Module, blocks: Tensor) -> float:
    """Returns the median seconds of a step."""
    optimizer, seconds = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(blocks) // BATCH)
    for batch in blocks.split(BATCH):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        schedule.step()
    return median(seconds)


def give_a_tree(model: nn.Module, blocks: Tensor, counts: Tensor, epochs: int) -> None:
    """Words with similar embeddings share a branch. The head learns on whitened features, which the body then gives."""
    with torch.no_grad():
        features = torch.cat([model.eval().base_model(batch).last_hidden_state[:, :-1] for batch in blocks.split(16)])
    features, targets = features.flatten(0, 1), blocks[:, 1:].flatten()
    norm, mean, scale = model.base_model.ln_f, features.mean(0), features.std(0)
    words = model.get_input_embeddings().weight.detach()
    tree = ts.StickTree.from_features(words * scale, torch.arange(len(words)))
    norm.weight.data /= scale
    norm.bias.data = (norm.bias.data - mean) / scale
    head = huggingface.replace_head(model, tree=tree).init_bias(counts)
    nn.init.zeros_(head.weight)
    train_head(head, features.sub_(mean).div_(scale), targets, epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that the script works")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of data sets")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer, original = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    text = " ".join(gzip.decompress((args.data / "austen.txt.gz").read_bytes()).decode().split())
    blocks = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
    blocks = blocks[torch.randperm(len(blocks))]
    held_out, for_head, steps = (4, 4, 1) if args.quick else (64, 1500, 40)
    test, train = blocks[:held_out], blocks[held_out:]

    model = copy.deepcopy(original)
    give_a_tree(model, train[:for_head], train.flatten().bincount(minlength=len(tokenizer)), 1 if args.quick else 4)
    print("| | perplexity before | after fine-tuning | s a step |\n| --- | --- | --- | --- |")
    for name, each in {"original": original, "tree head": model}.items():
        before, seconds = perplexity(each, test), fine_tune(each, train[-steps * BATCH :])
        print(f"| {name} | {before:.1f} | {perplexity(each, test):.1f} | {seconds:.2f} |", flush=True)
    prompt = tokenizer("It is a truth universally acknowledged", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=30, do_sample=True, top_k=20, pad_token_id=tokenizer.eos_token_id)
    print(repr(tokenizer.decode(tokens[0])))


if __name__ == "__main__":
    main()
