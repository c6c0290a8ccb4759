import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from outlast import BitFlip, Exactly, InputError, Jobs, Wear, harden
from outlast.copying import copied
from outlast.files.data import load_data
from outlast.files.models import load_model
from outlast.files.saved import load, save
from outlast.jobs.shipping import pack, unpack

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]


@pytest.fixture
def folder(tmp_path):
    config = transformers.DistilBertConfig(
        vocab_size=8, dim=8, n_layers=1, n_heads=2, hidden_dim=8, max_position_embeddings=6,
        id2label={0: "POSITIVE", 1: "NEGATIVE"},
    )  # fmt: skip
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path / "model")
    vocabulary = {word: place for place, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "model")
    (tmp_path / "lines.txt").write_text("good film\n\nbad\n" + "film " * 9)
    return tmp_path


def test_lines_go_through_the_models_tokenizer(folder):
    data = load_data(folder / "lines.txt", model=load_model(f"hf:{folder / 'model'}"))
    assert data.inputs["input_ids"].tolist() == [[2, 5, 7, 3, 0, 0], [2, 6, 3, 0, 0, 0], [2, 7, 7, 7, 7, 3]]
    assert data.inputs["attention_mask"].sum(1).tolist() == [4, 3, 6]
    assert "1 of them were cut" in data.notes[1]


def test_text_labels_follow_the_models_own_order(folder):
    (folder / "reviews.csv").write_text("review,mood\ngood film,positive\nbad film,negative\n")
    data = load_data(folder / "reviews.csv", model=load_model(str(folder / "model")))
    assert data.targets.tolist() == [0, 1]
    assert data.inputs["input_ids"][:, 1].tolist() == [5, 6]


def test_a_hardened_model_loads_back_with_its_tokenizer(folder):
    plain = load_model(str(folder / "model"))
    inputs = load_data(folder / "lines.txt", model=plain).inputs
    rows = {name: values.repeat(7, 1) for name, values in inputs.items()}
    wear = Wear(BitFlip(), when=Exactly(1))
    model = harden(plain, rows, wear, "spare-bits+guard-activations", runs=2, jobs=Jobs(1)).model
    save(model, folder / "hard.safetensors")
    loaded = load_model(str(folder / "hard.safetensors"))
    again = load_data(folder / "lines.txt", model=loaded).inputs
    assert torch.equal(loaded(**again).logits, model(**inputs).logits)


def test_code_that_comes_with_a_model_is_not_run(folder):
    (folder / "model" / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "model" / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="Cannot load the model"):
        load_model(str(folder / "model"))
    assert not (folder / "ran").exists()


def test_weights_that_would_be_random_are_refused(folder):
    path = folder / "model" / "config.json"
    path.write_text(path.read_text().replace("ForSequenceClassification", "ForMaskedLM"))
    with pytest.raises(InputError, match="would be random"):
        load_model(str(folder / "model"))


def test_a_head_is_not_dropped_when_the_class_is_not_named(folder):
    path = folder / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": None}))
    with pytest.raises(InputError, match="would lose classifier"):
        load_model(str(folder / "model"))


@pytest.mark.parametrize("way", ["copied", "pickled", "saved", "saved with like"])
def test_a_model_that_has_given_its_hidden_states_gives_them_again(folder, way):
    model, ids, path = load_model(str(folder / "model")), torch.tensor([[2, 5, 3]]), folder / "saved"
    wanted = model(ids, output_hidden_states=True).hidden_states
    save(model, path)
    twin = {
        "copied": lambda: copied(model),
        "pickled": lambda: unpack(pack(model)),
        "saved": lambda: load(path),
        "saved with like": lambda: load(path, like=model),
    }[way]()
    torch.testing.assert_close(twin(ids, output_hidden_states=True).hidden_states, wanted)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.classifier.register_forward_hook(lambda module, args, output: 2 * output),
        lambda model: setattr(model, "dropout", Doubled()),
        lambda model: setattr(model.dropout, "forward", lambda x: 2 * x),
    ],
)
def test_the_users_own_code_in_a_model_comes_from_like(folder, alter):
    model, like = (load_model(str(folder / "model")) for _ in range(2))
    alter(model), alter(like)
    torch.nn.init.normal_(model.classifier.weight)
    save(model, folder / "saved")
    ids = torch.tensor([[2, 5, 3]])
    assert torch.equal(load(folder / "saved", like)(ids).logits, model(ids).logits)
    with pytest.raises(InputError, match="your own code"):
        load(folder / "saved")


def test_a_timm_model_keeps_its_head(tmp_path):
    network = pytest.importorskip("timm").create_model("test_resnet", num_classes=3).eval()
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, x = load_model(str(tmp_path)), torch.randn(2, 3, 32, 32)
    save(model, tmp_path / "saved")
    for each in model, load(tmp_path / "saved"):
        torch.testing.assert_close(each(x).logits, network(x))


def test_an_encoder_decoder_gives_the_first_token_of_its_answer(folder):
    config = transformers.T5Config(
        vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=4
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder / "model")
    model = load_model(str(folder / "model"))
    inputs = load_data(folder / "lines.txt", model=model).inputs
    first = model.generate(
        inputs["input_ids"], attention_mask=inputs["attention_mask"], max_new_tokens=1,
        output_logits=True, return_dict_in_generate=True,
    ).logits[0]  # fmt: skip
    torch.testing.assert_close(model(**inputs).logits[:, 0], first)


def test_a_classifier_with_no_padding_token_answers_a_batch_as_it_does_each_line(tmp_path):
    config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=2)
    (own := transformers.GPT2ForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    transformers.GPT2Tokenizer({"a": 0, "b": 1, "<|endoftext|>": 2}, []).save_pretrained(tmp_path)
    (tmp_path / "lines.txt").write_text("abba\nb\n")
    model = load_model(str(tmp_path))
    wanted = torch.cat([own(torch.tensor([ids])).logits for ids in ([0, 1, 1, 0], [1])])
    torch.testing.assert_close(model(**load_data(tmp_path / "lines.txt", model=model).inputs).logits, wanted)
    with pytest.raises(InputError, match=r"Set model\.config\.pad_token_id = 2"):
        load_data(tmp_path / "lines.txt", model=type(own).from_pretrained(tmp_path))


def test_images_of_different_sizes_are_padded_as_the_processor_pads_a_batch(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, encoder_layers=1, decoder_layers=1, num_queries=2
    )
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "model")
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 32})
    processor.save_pretrained(tmp_path / "model")
    (tmp_path / "images").mkdir()
    images = [Image.new("RGB", size, "teal") for size in ((20, 30), (40, 20))]
    for place, image in enumerate(images):
        image.save(tmp_path / "images" / f"{place}.png")
    data = load_data(tmp_path / "images", model=load_model(str(tmp_path / "model")))
    torch.testing.assert_close(data.inputs, dict(processor(images, return_tensors="pt")))


def test_images_go_through_the_models_processor(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "model")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(processor))
    (tmp_path / "images").mkdir()
    for side in (10, 20):
        Image.new("L", (side, side), 0).save(tmp_path / "images" / f"{side}.png")
    Image.fromarray(np.full((9, 9), 65535 // 5, np.uint16)).save(tmp_path / "images" / "sixteen-bit.png")
    data = load_data(tmp_path / "images", model=load_model(str(tmp_path / "model")))
    torch.testing.assert_close(data.inputs, torch.tensor([-1, -1, -0.6]).view(3, 1, 1, 1).expand(3, 3, 8, 8))
