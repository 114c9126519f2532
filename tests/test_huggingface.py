"""Transformers models with a head. These are tiny and random; `make test-hub` runs pretrained ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchstick as ts
from torchstick import huggingface as hf

transformers = pytest.importorskip("transformers")
WORDS = 200
TOKENS = torch.arange(24).view(4, 6) * 7


def classifier():
    config = transformers.DistilBertConfig(vocab_size=WORDS, dim=8, n_layers=1, n_heads=1, hidden_dim=8, num_labels=3)
    return transformers.DistilBertForSequenceClassification(config).eval()


def language_model():
    sizes = {"vocab_size": WORDS, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    ).eval()


def translator():
    sizes = {"vocab_size": WORDS, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()


@pytest.mark.parametrize(
    ("make", "labels"), [(classifier, torch.tensor([0, 2, 1, 1])), (language_model, TOKENS), (translator, TOKENS)]
)
def test_a_swap_keeps_the_predictions_and_the_loss(make, labels):
    model = make()
    before = model(TOKENS, labels=labels)
    hf.replace_head(model)
    after = copy.deepcopy(model)(TOKENS, labels=labels)
    assert_close([after.loss, after.logits], [before.loss, before.logits.log_softmax(-1)])
    assert_close(model(TOKENS, labels=labels, return_dict=False)[:2], (after.loss, after.logits))


def test_a_bayesian_head_keeps_its_kl_under_trainer_and_is_loaded_again(tmp_path):
    model, labels = classifier(), torch.tensor([0, 2, 1, 1])
    hf.replace_head(model)
    head = hf.replace_head(model, bayesian=True, covariance="full")
    features = hf.head_features(model, {"input_ids": TOKENS, "labels": labels})
    head.fit(features, labels, progress=False)
    assert_close(model(TOKENS, labels=labels).loss, head(features, labels))
    before = head.log_scale.clone()
    rows = [{"input_ids": tokens, "labels": label} for tokens, label in zip(TOKENS, labels, strict=True)]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert not torch.equal(head.log_scale, before)
    loaded = hf.from_pretrained(transformers.AutoModelForSequenceClassification, tmp_path / "checkpoint-2")
    assert_close(dict(loaded(TOKENS, labels=labels)), dict(model.eval()(TOKENS, labels=labels)))


@pytest.mark.parametrize("tree", [None, ts.StickTree.from_counts(torch.arange(WORDS) + 50)])
def test_a_language_model_generates_and_is_loaded_again(tree, tmp_path):
    model = language_model()
    head = hf.replace_head(model, tree=tree)
    model.tie_weights()
    assert (head.weight is model.transformer.wte.weight) == (tree is None)
    log_probs, training = model(TOKENS).logits, model.train()(TOKENS, labels=TOKENS, num_items_in_batch=40)
    assert training.logits is None
    assert_close(training.loss, F.nll_loss(log_probs[:, :-1].mT, TOKENS[:, 1:]) / 2)
    model.eval().save_pretrained(tmp_path)
    loaded = hf.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)
    assert (loaded.lm_head.weight is loaded.transformer.wte.weight) == (tree is None)
    assert_close(loaded(TOKENS).logits, log_probs)
    assert loaded.generate(TOKENS[1:2], max_new_tokens=3, pad_token_id=0)[0, 6] == log_probs[1, -1].argmax()


def test_a_failure_leaves_the_model_usable(tmp_path):
    model = classifier()
    with pytest.raises(ValueError, match="covariance"):
        hf.replace_head(model, bayesian=True, covariance="round")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="without a torchstick head"):
        hf.from_pretrained(type(model), tmp_path)
    hf.replace_head(model)
    with pytest.raises(IndexError):
        model(TOKENS + WORDS, labels=TOKENS[:, 0])
    assert model(TOKENS).loss is None


SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


@pytest.mark.parametrize(
    ("family", "task", "options", "labels"),
    [
        ("Bert", "MaskedLM", {}, TOKENS),
        ("Llama", "SequenceClassification", {"pad_token_id": 35}, torch.tensor([0, 1, 1, 0])),
        (
            "Mixtral",
            "CausalLM",
            {"num_key_value_heads": 1, "output_router_logits": True, "router_aux_loss_coef": 0.5},
            TOKENS,
        ),
    ],
)
def test_other_models_keep_their_loss(family, task, options, labels, tmp_path):
    kind = getattr(transformers, f"{family}For{task}")
    model = kind(kind.config_class(**SMALL, **options)).eval()
    before = model(TOKENS, labels=labels).loss
    hf.replace_head(model)
    model.save_pretrained(tmp_path)
    assert_close(
        [each(TOKENS, labels=labels).loss for each in (model, hf.from_pretrained(kind, tmp_path))], [before] * 2
    )


def test_what_a_head_cannot_stand_in_for_is_refused():
    for kind in (transformers.CohereForCausalLM, transformers.BertForQuestionAnswering):
        with pytest.raises(ValueError, match="scores as they are"):
            hf.replace_head(kind(kind.config_class(**SMALL)))
    with pytest.raises(ValueError, match="only the default head"):
        hf.replace_head(translator(), bayesian=True)
    hf.replace_head(model := classifier())
    with pytest.raises(ValueError, match="several labels"):
        model(TOKENS, labels=torch.ones(4, 3))
