"""Models as they come."""

import numpy as np
import pytest
import torch
from campaigns.loop import SERIAL, assert_as_in_the_loop, faulty_outputs, some_faults
from torch import nn

import outlast

HARMFUL = outlast.BitFlip([0, 22, 24, 25, 30, 31])


def text(padded):
    ids, mask = torch.randint(1, 30, (5, 6)), torch.ones(5, 6, dtype=torch.long)
    if padded:
        mask[3, 4:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def hugging_face(name):
    hf = pytest.importorskip("transformers")
    wide = {"initializer_range": 0.3}
    if name == "resnet":
        config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[2, 1], num_labels=5)
        return hf.ResNetForImageClassification(config).eval()
    if name == "vit":
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = hf.ViTConfig(image_size=32, num_labels=5, **sizes, **wide)
        return hf.ViTForImageClassification(config).eval()
    if name == "distilbert":
        config = hf.DistilBertConfig(
            vocab_size=30, n_layers=2, n_heads=2, dim=8, hidden_dim=16, num_labels=5, **wide
        )
        return hf.DistilBertForSequenceClassification(config).eval()
    config = hf.GPT2Config(
        vocab_size=30, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **wide
    )
    return hf.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("on", ["parameters", "activations"])
@pytest.mark.parametrize("name", ["resnet", "vit", "distilbert", "gpt2"])
def test_hugging_face_models(name, on):
    model = hugging_face(name)
    x = torch.randn(5, 3, 32, 32) if name in ("resnet", "vit") else text(padded=name == "distilbert")
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, on, 80)).changed.any()


@pytest.mark.parametrize("padded", [False, True])
def test_the_next_token_is_read_at_the_last_unpadded_position_over_the_vocabulary(padded):
    model, x = hugging_face("gpt2"), text(padded)
    faults = some_faults(model, x, HARMFUL, "links", 100)
    healthy, faulty = faulty_outputs(model, x, faults)
    rows, last = torch.arange(5), x["attention_mask"].sum(1) - 1
    healthy, faulty = healthy[rows, last], faulty[:, rows, last]
    result = outlast.replay(model, x, faults, prediction="next-token", jobs=SERIAL)
    assert result.route == "graph"
    assert result.changed.any()
    np.testing.assert_array_equal(
        result.changed, (faulty.argmax(-1) != healthy.argmax(-1)) | ~faulty.isfinite().all(-1)
    )


def test_hidden_states_are_not_taken_for_classes():
    model, x = hugging_face("distilbert").distilbert, text(padded=True)
    for call in (outlast.assess, outlast.sweep):
        with pytest.raises(outlast.InputError, match=r"last_hidden_state.*tolerance"):
            call(model, x)
    assert outlast.assess(model, x, tolerance=0.1, budget=300, jobs=SERIAL).sdc.value > 0


class Tagger(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return {"logits": super().forward(input_ids)}


@pytest.mark.parametrize("filler", [0, 1, -100])
def test_the_labels_of_padded_positions_do_not_count(filler):
    model, ids = Tagger.from_pretrained(torch.eye(3), freeze=False), torch.tensor([[1, 0], [2, 0]])
    x, labels = {"input_ids": ids, "attention_mask": (ids != 0).long()}, torch.tensor([[1, filler]] * 2)
    assert outlast.sweep(model, x, "dead", rates=[0], runs=1, labels=labels).healthy == 0.5
    fault = outlast.Schedule.from_map({"weight": [[0, 0, 0], [0, 0, 1], [0, 0, 0]]}, outlast.Stuck(5))
    assert outlast.replay(model, x, fault, labels=labels).to_frame()["accuracy_lost"].tolist() == [0.5]


def test_padded_positions_are_not_predictions():
    model, ids = Tagger.from_pretrained(torch.eye(3), freeze=False), torch.tensor([[1, 2], [1, 0]] * 9)
    faults = outlast.Schedule.from_map({"weight": torch.eye(3).flip(1)}, outlast.Stuck(5))
    x = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    changed = outlast.replay(model, x, faults, task="classification").changed
    assert changed[:, :2].tolist() == [[False, False], [False, False], [True, False]]


class Marker(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids).squeeze(-1)


def test_padding_is_left_out_of_one_number_to_a_position():
    model = Marker.from_pretrained(-torch.ones(3, 1), freeze=False)
    ids = torch.tensor([[1, 2], [1, 0]] * 9)
    x = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    faults = outlast.Schedule.from_map({"weight": [1, 0, 1]}, outlast.Stuck(5))
    for options in ({"prediction": "logit"}, {"tolerance": 0.1}):
        with pytest.raises(outlast.InputError, match=r"\[rows, positions, 1\]"):
            outlast.replay(model, x, faults, **options)
        changed = outlast.replay(Tagger.from_pretrained(model.weight), x, faults, **options).changed
        assert changed[:, :2].tolist() == [[False, False], [True, False]]


def test_the_targets_of_padded_positions_do_not_count():
    model, ids = Tagger.from_pretrained(torch.eye(3), freeze=False), torch.tensor([[1, 0], [2, 0]])
    x = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    labels = torch.eye(3)[ids].mul(1.05).masked_fill(ids[..., None] == 0, -1)
    assert outlast.sweep(model, x, "dead", rates=[0], runs=1, labels=labels).healthy > 0.99
    fault = outlast.Schedule.from_map({"weight": [[0, 0, 0], [0, 0, 1], [0, 0, 0]]}, outlast.Stuck(5))
    table = outlast.replay(model, x, fault, labels=labels, tolerance=0.1).to_frame()
    assert table["accuracy_lost"].tolist() == [0.5]


class Recurrent(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.words, self.core = nn.Embedding(12, 6), core
        self.head = nn.Linear(core.hidden_size * (1 + core.bidirectional), 4, bias=False)

    def forward(self, tokens):
        if self.core.batch_first:
            return self.head(self.core(self.words(tokens))[0][:, -1])
        return self.head(self.core(self.words(tokens.t()))[0].mean(0))


@pytest.mark.parametrize(
    "core",
    [
        lambda: nn.LSTM(6, 5, 3, batch_first=True),
        lambda: nn.LSTM(6, 5, 2, bidirectional=True),
        lambda: nn.GRU(6, 5, 2, batch_first=True, bias=False),
        lambda: nn.RNN(6, 5, nonlinearity="relu"),
    ],
)
@pytest.mark.parametrize("rows", [3, 8], ids=["cell by cell", "fused"])
def test_recurrent_networks(core, rows):
    model, x = Recurrent(core()), torch.randint(12, (rows, 4))
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, count=100)).changed.any()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_last_state_of_a_recurrent_network_that_starts_from_a_given_one(kind):
    class Encoder(kind):
        def forward(self, x):
            start = x[:, 0].expand(2, -1, -1).contiguous()
            _, end = super().forward(x, (start, -start) if kind is nn.LSTM else start)
            return torch.cat(list(end[1] if kind is nn.LSTM else end), 1)

    model, x = Encoder(3, 3, bidirectional=True, batch_first=True), torch.randn(4, 5, 3)
    faults = some_faults(model, x, outlast.BitFlip([22, 23, 31]), "links", 100)
    healthy, faulty = faulty_outputs(model, x, faults)
    expected = (faulty - healthy).abs().amax(-1) > 0.01
    assert 0.2 < expected.float().mean() < 0.8
    np.testing.assert_array_equal(outlast.replay(model, x, faults, tolerance=0.01).changed, expected)


@pytest.mark.parametrize("on", ["parameters", "activations"])
def test_packed_attention_projections(on):
    model = nn.Sequential(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Flatten(), nn.Linear(24, 4)
    )
    x = torch.randn(6, 3, 8)
    assert assert_as_in_the_loop(model.eval(), x, some_faults(model, x, HARMFUL, on, 100)).changed.any()


def mlp():
    return nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4, bias=False)
    )


def test_int8_weights_as_torchao_stores_them():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = mlp(), 3 * torch.randn(20, 8)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    faults = some_faults(model, x, "bitflip", "links", 100)
    assert faults.to_frame()["bit"].max() == 7
    assert assert_as_in_the_loop(model, x, faults).changed.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    model, x = mlp().to(dtype), 3 * torch.randn(20, 8, dtype=dtype)
    faults = some_faults(model, x, "bitflip", count=200)
    assert assert_as_in_the_loop(model, x, faults, tie=2 * torch.finfo(dtype).eps).changed.any()


def test_weights_that_are_computed_from_what_is_stored():
    model, x = mlp(), 3 * torch.randn(20, 8)
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Hardtanh(-0.2, 0.2))
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, count=150)).changed.any()


@pytest.mark.parametrize("dimensions", [1, 3])
def test_convolutions_in_other_dimensions(dimensions):
    convolution = getattr(nn, f"Conv{dimensions}d")
    model = nn.Sequential(convolution(2, 4, 3, 2, 1), nn.ReLU(), convolution(4, 3, 2), nn.Flatten())
    x = torch.randn(6, 2, *[5] * dimensions)
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, count=100)).changed.any()


def test_channels_last_weights_are_struck_at_their_logical_index():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.ReLU(), nn.Conv2d(4, 5, 2), nn.Flatten())
    model, x = model.to(memory_format=torch.channels_last), torch.randn(9, 3, 3, 3)
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, "links", 100)).changed.any()


@pytest.mark.parametrize("judge", ["mean", "median"])
def test_a_cluster(judge):
    model, x = outlast.Cluster([mlp() for _ in range(3)], judge), 3 * torch.randn(20, 8)
    result = assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, count=150))
    assert result.changed.any()
    assert not result.non_finite.any()


@pytest.mark.parametrize("methods", ["secded", "spare-bits", "guard-weights+guard-activations"])
def test_a_hardened_model(methods):
    x, wear = 3 * torch.randn(60, 8), outlast.Wear("bitflip", when=outlast.Exactly(1))
    model = outlast.harden(mlp(), (x, torch.arange(60) % 4), wear, methods, runs=2, jobs=SERIAL).model
    result = assert_as_in_the_loop(model, x, some_faults(model, x, "bitflip", count=200))
    assert not result.non_finite.any()
    assert result.changed.any() == (methods != "secded")


def test_a_bit_that_a_codes_short_words_lack_is_struck_only_in_the_weights():
    x, wear = torch.randn(60, 8), outlast.Wear("bitflip", when=outlast.Exactly(1))
    model = outlast.harden(mlp(), (x, torch.arange(60) % 4), wear, "secded", runs=2, jobs=SERIAL).model
    assert outlast.assess(model, x, outlast.BitFlip([30]), budget=50).by_bit["faults"].tolist() == [480]
