"""Swap the head of a pretrained classifier, make it Bayesian, fine-tune it under Trainer, and load it again."""

import argparse
import itertools
import tempfile

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from torchstick import huggingface

OPINIONS = [["dull", "a mess", "painful to watch", "badly made"], ["superb", "a delight", "deeply moving", "well made"]]
SUBJECTS = ["The film", "The acting", "The ending", "Every scene"]
QUESTIONS = ["The film is a joy.", "The plot is tedious.", "The train leaves at nine."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that the script works")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model)
    made_up = [
        (f"{subject} is {opinion}.", label)
        for label in (0, 1)
        for subject, opinion in itertools.product(SUBJECTS, OPINIONS[label])
    ]
    texts, labels = zip(*made_up, strict=True)
    questions = tokenizer(QUESTIONS, padding=True, return_tensors="pt")

    before = model(**questions).logits.softmax(1)
    huggingface.replace_head(model)
    print(f"The swap changes the probabilities by {(model(**questions).logits.exp() - before).abs().max():.0e}")

    head = huggingface.replace_head(model, bayesian=True)
    head.fit(huggingface.head_features(model, tokenizer(list(texts), padding=True, return_tensors="pt")), labels)
    for question, doubt in zip(
        QUESTIONS, head.uncertainty(huggingface.head_features(model, questions)).epistemic, strict=True
    ):
        print(f"{doubt:.4f} nats of epistemic uncertainty: {question}")

    with tempfile.TemporaryDirectory() as folder:
        rows = [{**tokenizer(text), "labels": label} for text, label in made_up]
        settings = TrainingArguments(
            folder, max_steps=1 if args.quick else 8, learning_rate=1e-5, report_to=[], save_strategy="no"
        )
        trainer = Trainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        trainer.save_model()
        loaded = huggingface.from_pretrained(AutoModelForSequenceClassification, folder)
        same = torch.allclose(loaded(**questions).logits, model.cpu().eval()(**questions).logits)
    print(f"The loaded model gives {'the same' if same else 'other'} predictions")


if __name__ == "__main__":
    main()
