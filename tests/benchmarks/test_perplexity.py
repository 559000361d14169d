from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks.library import perplexity
from benchmarks.request import Request
from kernelwright.base.errors import BadInput

WORDS = 50


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.body = nn.Sequential(nn.Embedding(WORDS, 200), nn.Linear(200, 16))
        self.lm_head = nn.Linear(16, WORDS)
        self.bfloat16()

    def forward(self, ids, use_cache=True):
        return SimpleNamespace(logits=self.lm_head(self.body(ids)))


def test_the_texts_are_prose_and_share_no_paragraph():
    calibration, evaluation = (set(text.split("\n\n")) for text in perplexity.texts())
    assert not calibration & evaluation
    for text in (calibration, evaluation):
        assert sum(len(each.split()) for each in text) > 3000
        assert not any(">>>" in each or "::=" in each for each in text)


@torch.no_grad()
def test_a_token_is_predicted_from_those_before_it():
    model, windows = Bigrams().float(), torch.tensor([[4, 7, 9], [1, 2, 3]])
    chances = model(torch.tensor([4, 7, 1, 2])).logits.softmax(-1)[range(4), [7, 9, 2, 3]]
    torch.testing.assert_close(perplexity.losses(model, windows), -chances.log())


@torch.no_grad()
def test_pruning_takes_the_same_share_of_each_row_and_spares_the_head():
    model = Bigrams()
    model.body[0].weight[:, 0] *= 1e6
    perplexity.prune(model, torch.arange(WORDS), 0.7)
    assert (model.body[1].weight == 0).sum(1).tolist() == [140] * 16
    assert model.body[1].weight[:, 0].all() and model.lm_head.weight.all()


def test_every_case_gives_a_row_and_only_sparse_changes_nothing():
    examples, windows = torch.randint(WORDS, (2, 4, 32))
    original = cache(partial(perplexity.losses, Bigrams(), windows))
    rows = [
        {"problem": str(case)} | perplexity.row_of(case, Bigrams, examples, windows, original)
        for case in perplexity.CASES
    ]
    for row in rows:
        assert row["layers"] == 1
        assert (row["largest_change_of_a_loss"] < 1e-5) == (row["format"] == "sparse")
        assert row["perplexity"] / row["unconverted_perplexity"] == pytest.approx(1 + row["change"])
    origin = {"device": "CPU", "software": {}, "commit": "abc", "python": "3.11"}
    lines = perplexity.section([perplexity.summary(rows) | origin])
    assert sum(line.startswith("| w4a4") for line in lines) == 4


def test_a_card_is_refused():
    with pytest.raises(BadInput, match="--device cpu"):
        perplexity.measure(Request("cuda:0"))
