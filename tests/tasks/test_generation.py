import html

import pytest
import torch
import transformers
from language_models import PAD, STOP, TOKENS, built, generated, listed, prompts
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

import outlast
from outlast.cli.app import app
from outlast.tasks.generation import loops

JOBS, TASK = outlast.Jobs(workers=1), outlast.Generation(tokens=TOKENS)


def test_prompts_may_be_padded_on_either_side():
    model, x = built("sliding"), prompts()
    order = (1 - x["attention_mask"]).argsort(dim=1, stable=True)
    wanted = generated(model, x)
    assert listed(TASK.predict(model, {name: each.gather(1, order) for name, each in x.items()})) == wanted
    assert min(map(len, wanted)) < TOKENS


def test_an_encoder_decoder_is_scored_against_labels_that_it_does_not_see():
    model, x = built("t5"), prompts()
    labels = torch.tensor([each + [-100] * (TOKENS - len(each)) for each in generated(model, x)])
    labels[0, 0] += 1
    assert outlast.evaluate(model, (x, labels), TASK).value == 0.75


@pytest.mark.parametrize(
    ("text", "is_looping"),
    [
        ([*range(9), *[7] * 12], True),
        ([*range(9), *[1, 2, 3, 4, 5] * 3, -100], True),
        ([*range(9), *[7] * 11], False),
        ([*range(9), *[9, 8, 7, 6, 5, 4] * 2], False),
        ([1, 2, *[-100] * 20], False),
    ],
)
def test_a_loop_is_a_few_tokens_over_and_over(text, is_looping):
    assert loops(torch.tensor([text]).float()).item() is is_looping


def test_a_module_that_generates_for_itself_needs_no_task():
    class Writer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = built("sliding")

        def forward(self, **x):
            return self.model.generate(**x, max_new_tokens=TOKENS)

    x = {name: each[1:3] for name, each in prompts().items()}
    labels = torch.tensor([each + [-100] * (TOKENS - len(each)) for each in generated(built("sliding"), x)])
    score = outlast.evaluate(Writer(), (x, labels))
    assert (score.task, score.value) == ("Generation", 1)


def test_an_answer_must_fit_the_models_positions():
    with pytest.raises(outlast.InputError, match="room for 8 tokens"):
        outlast.assess(built("gpt2"), prompts(), task="generation")


def test_a_life_and_a_mission_need_no_labels():
    model, x, task, upsets = built("t5"), prompts(), outlast.Generation(tokens=2), outlast.Upsets(1e-5)
    shared = {"hours": 240, "every": 120, "task": task, "jobs": JOBS}
    life = outlast.lifetime(model, x, upsets, strategies=["checksum+reload"], runs=1, **shared)
    assert (life.settings.score, life.settings.reference) == ("agreement", 1)
    flown = outlast.mission(model, x, upsets, strategies=["checksum+reload"], samples=1, **shared)
    assert flown["checksum+reload"].wrong_per_million.value == 0
    with pytest.raises(outlast.InputError, match="cannot heal"):
        outlast.lifetime(model, x, strategies=["heal"], task=task)


def test_one_command_reports_text_as_text(tmp_path):
    words = ["[CLS]", "[PAD]", "[UNK]", "[SEP]", *(f"<b>{k}</b>" for k in range(20))]
    assert (words[PAD], words[STOP]) == ("[PAD]", "[SEP]")
    splitter = Tokenizer(models.WordLevel({word: k for k, word in enumerate(words)}, "[UNK]"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]")
    for each in tokenizer, built("gpt2"):
        each.save_pretrained(tmp_path / "model")
    (tmp_path / "asked.csv").write_text(
        "prompt,answer\n<b>1</b> <b>2</b>,<b>7</b>\n<b>3</b>,<b>4</b> <b>4</b>\n"
    )
    options = ["--tokens", "3", "--bits", "30", "--match", "*ln_f.bias", "--budget", "4", "--workers", "1"]
    paths = [tmp_path / "asked.csv", "--model", tmp_path / "model", "--out", tmp_path / "out"]
    result = CliRunner().invoke(app, ["assess", *map(str, paths), *options])
    assert result.exit_code == 0, result.output
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<b>" not in page
    assert any(f"<pre>{html.escape(prompt)}</pre>" in page for prompt in ("<b>1</b> <b>2</b>", "<b>3</b>"))
    assert "With the fault: differs from token" in page
    assert "Accuracy lost" in page
