"""Pages fence what can run by itself as `python`, and fragments as `py`."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import outlast

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M) for page in PAGES
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page, blocks in CODE.items() if blocks])
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(CODE[page]), "utf-8")
    runpy.run_path("page.py", run_name="__main__")


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")) for page in PAGES}
    assert [link for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[ROOT / "README.md"]} >= set(ROOT.glob("docs/*.md"))


def test_the_reference_names_every_export():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [
        name for name in outlast.__all__ if f"`{name}`" not in text or not getattr(outlast, name).__doc__
    ] == []


def test_the_serving_loop_heals_across_a_restart():
    names = runpy.run_path(str(ROOT / "examples" / "serving_loop.py"))
    assert names["damaged"] + 0.1 < names["healthy"] < names["healed"] + 0.03


def test_the_pretrained_example_heals_a_small_model_of_the_same_kind(tmp_path):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "heal_pretrained.py"))
    words = re.findall(r"\w+", " ".join([*example["FRAMES"], *example["SERVED"], *example["UNSEEN"]]).lower())
    vocabulary = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    transformers.BertTokenizer({word: place for place, word in enumerate(vocabulary)}).save_pretrained(
        tmp_path
    )
    shape = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
    transformers.set_seed(0)
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), num_labels=4, **shape)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    damaged, *_, healed = example["main"](tmp_path, batches=60, fraction=0.1)
    assert healed > damaged


def test_every_export_shows_its_signature():
    exports = (getattr(outlast, name) for name in outlast.__all__)
    assert all(inspect.signature(each) is not None for each in exports if each is not outlast.InputError)
