import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import outlast
from outlast import Cluster, Exactly, Healer, InputError, Wear, damage

CLASSES = {"task": "classification"}


def serve(healer, x, steps, labels=None, first=0):
    for step in range(first, first + steps):
        rows = torch.arange(64 * step, 64 * step + 64) % len(x)
        answer = healer(x[rows], None if labels is None else labels[rows])
    return answer


def agreement(outputs, healthy):
    return ((outputs.argmax(-1) == healthy.argmax(-1)) & outputs.isfinite().all(-1)).float().mean().item()


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


@pytest.mark.parametrize("judge", ["mean", "median", "weighted"])
def test_it_heals_a_burst_in_a_plain_serving_loop(judge, members, blobs):
    x, cluster = blobs[0], Cluster(members, judge).eval()
    healthy, healer = cluster(x), Healer(cluster, x[:600], **CLASSES)
    serve(healer, x, 40)
    torch.manual_seed(0)
    for weight in cluster.parameters():
        weight.data *= torch.rand_like(weight) > 0.7
    assert agreement(cluster(x), healthy) < 0.85
    with torch.inference_mode():
        serve(healer, x.clone(), 150)
    assert agreement(cluster(x[600:]), healthy[600:]) > 0.97
    assert all(weight.grad is None for weight in cluster.parameters())


def test_a_healthy_model_is_never_written_to_and_is_rarely_checked(members, blobs):
    model = nn.Sequential(members[0], nn.Dropout(0.5), nn.BatchNorm1d(4)).train()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    healer = Healer(model, blobs[0], **CLASSES)
    serve(healer, blobs[0] + 3, 400)
    assert same_weights(model, before)
    assert not model[2].running_mean.any()
    assert model.training
    assert healer.work.backward == 0
    assert 1 < healer.work.passes < 1.06
    assert torch.equal(torch.get_rng_state(), random_state)


def test_it_makes_up_for_a_wholly_dead_member_in_a_regression(members, blobs):
    x, cluster = blobs[0], Cluster(members)
    healthy, healer = cluster(x).detach(), Healer(cluster, x, task="regression")
    with damage(members[0], Wear("dead", "parameters", Exactly(fraction=1)).sample(members[0])):
        assert (cluster(x) - healthy).square().mean() > 0.05 * healthy.var()
        serve(healer, x, 100)
        assert (cluster(x) - healthy).square().mean() < 0.005 * healthy.var()
        assert not any(weight.any() for weight in members[0].parameters())


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("fault", [outlast.StuckBit(1, [30]), outlast.BitFlip([30])])
def test_it_survives_exponent_bits_that_give_infinities(fault, size, members, blobs):
    x, cluster = blobs[0], Cluster(members[:size])
    healthy, healer = cluster(x), Healer(cluster, x, **CLASSES)
    with damage(cluster, Wear(fault, when=Exactly(fraction=0.05)).sample(cluster)):
        assert agreement(cluster(x), healthy) < 0.6
        assert serve(healer, x, 1).isfinite().all()
        serve(healer, x, 150)
        assert agreement(cluster(x), healthy) > 0.95


@pytest.mark.parametrize("value", [float("inf"), 1e20])
def test_a_member_past_mending_is_left_out(value, members, blobs):
    x, cluster = blobs[0], Cluster(members)
    healthy, healer = cluster(x), Healer(cluster, x, **CLASSES)
    with damage(cluster, Wear(outlast.Stuck(value), when=Exactly(20), match="members.0").sample(cluster)):
        serve(healer, x, 60)
        assert agreement(healer.answer(x), healthy) > 0.97
    assert all(weight.isfinite().all() for weight in cluster.parameters())


@pytest.mark.parametrize(
    "tail", [nn.Softmax(-1), nn.Sigmoid(), nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))]
)
def test_probabilities_and_lone_scores_heal_too(tail, members, blobs):
    x, model = blobs[0], nn.Sequential(members[0], tail)
    healthy, healer = model(x).detach(), Healer(model, x, **CLASSES)
    with damage(model, Wear("dead", when=Exactly(fraction=0.3), match="0").sample(model)):
        before = (model(x) - healthy).square().mean()
        assert serve(healer, x, 100).shape == healthy[:64].shape
        assert (model(x) - healthy).square().mean() < before / 4


def test_token_inputs_of_changing_length_are_served():
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(9, 16, sparse=True), nn.Linear(16, 3)

        def forward(self, ids):
            return {"logits": 10 * self.out(self.embed(ids).mean(1))}

    torch.manual_seed(0)
    cluster, ids = Cluster([Tokens(), Tokens()]), torch.randint(9, (400, 5))
    healthy, healer = cluster(ids=ids), Healer(cluster, {"ids": ids}, **CLASSES)
    with damage(cluster, Wear("dead", when=Exactly(fraction=0.3)).sample(cluster)):
        before = agreement(cluster(ids=ids), healthy)
        for step in range(100):
            healer({"ids": ids[:64, : 2 + step % 3]})
        assert agreement(cluster(ids=ids), healthy) > 0.95 > before


@pytest.mark.parametrize("every", [1, 10])
def test_a_teacher_adds_what_a_few_anchors_lack(every, members, blobs):
    x, y = blobs

    def accuracy_after(taught):
        model = copy.deepcopy(members[0])
        healer = Healer(model, x[y == 0], anchors=16, **CLASSES)
        with damage(model, Wear("stuck", when=Exactly(fraction=0.5)).sample(model)):
            for step in range(200):
                serve(healer, x, 1, y if taught and step % every == 0 else None, first=step)
            return (model(x).argmax(1) == y).float().mean()

    assert accuracy_after(taught=True) > accuracy_after(taught=False) + 0.1


@pytest.mark.parametrize("taught", [False, True])
def test_the_papers_feedback_is_the_printed_rule(taught, blobs):
    torch.manual_seed(0)
    (x, y), members = blobs, [nn.Sequential(nn.Linear(8, 4), nn.Sigmoid()) for _ in range(3)]
    weights = torch.stack([torch.cat([m[0].weight, m[0].bias[:, None]], 1).detach() for m in members])
    healer = Healer(Cluster(members), x, feedback="paper", rule=outlast.Backprop(0.5, 0.5), **CLASSES)
    change = torch.zeros_like(weights)
    for row in range(20):
        pattern = torch.cat([x[row], torch.ones(1)])
        outputs = (weights @ pattern).sigmoid()
        target = torch.eye(4)[y[row]] if taught else outputs.mean(0)
        change = 0.5 * ((target - outputs) * outputs * (1 - outputs))[..., None] * pattern + 0.5 * change
        weights += change
        answer = healer(x[row : row + 1], y[row : row + 1] if taught else None)
        torch.testing.assert_close(answer[0], outputs.mean(0))
    torch.testing.assert_close(torch.stack([member[0].weight for member in members]), weights[..., :8])


@pytest.mark.parametrize("pause", [3, 70])
@pytest.mark.parametrize("feedback", ["anchors", "paper"])
def test_a_resumed_healer_equals_an_unbroken_one(feedback, pause, members, blobs, tmp_path):
    x, fresh = blobs[0], Cluster(copy.deepcopy(members), "weighted")
    cluster = Cluster(members, "weighted")
    healer = Healer(cluster, x, feedback=feedback, **CLASSES)
    schedule = Wear("stuck", when=Exactly(fraction=0.3)).sample(cluster, horizon=100)

    def run(healer, damaged, steps):
        for step in steps:
            damaged.advance(step)
            serve(healer, x, 1, first=step)

    with damage(cluster, schedule) as damaged, damage(fresh, schedule) as damaged_again:
        run(healer, damaged, range(pause))
        healer.save(tmp_path / "healer.safetensors")
        damaged_again.advance(pause - 1)
        resumed = Healer.load(tmp_path / "healer.safetensors", fresh)
        run(healer, damaged, range(pause, 100))
        run(resumed, damaged_again, range(pause, 100))
        assert same_weights(cluster, fresh)
        assert torch.equal(healer.answer(x), resumed.answer(x))
        assert resumed.work == healer.work


def test_format_1_opens_and_carries_on():
    model = nn.Linear(2, 2)
    healer = Healer.load(Path(__file__).with_name("format-1.safetensors"), model)
    assert healer.work.served == 192
    assert not torch.allclose(model.weight, torch.eye(2), atol=0.2)  # It was saved half healed.
    serve(healer, torch.randn(64, 2), 200)
    assert torch.allclose(model.weight, torch.eye(2), atol=0.1)


def test_frozen_layers_stay_frozen_after_a_restart(members, blobs, tmp_path):
    members[0][0].requires_grad_(False)
    Healer(members[0], blobs[0], **CLASSES).save(tmp_path / "healer")
    Healer.load(tmp_path / "healer", members[1])
    assert [each.requires_grad for each in members[1].parameters()] == [False, False, True, True]


def test_missing_labels_do_not_stop_the_healing(members, blobs):
    x, model = blobs[0], members[0]
    healthy, healer = model(x).detach(), Healer(model, x, task="regression")
    model[0].weight.data[:8] = 0
    before, labels = (model(x) - healthy).square().mean(), healthy.clone()
    labels[::7] = torch.nan
    serve(healer, x, 80, labels)
    assert (model(x) - healthy).square().mean() < before / 10


@pytest.mark.parametrize("taught", [False, True])
def test_multilabel_healing_restores_the_common_level_too(taught, members, blobs):
    x, model = blobs[0], members[0]
    healthy, healer = model(x) > 0, Healer(model, x, task="multilabel")
    model[2].bias.data += 3
    assert healer.health().warning
    serve(healer, x, 150, healthy.float() if taught else None)
    assert ((model(x) > 0) == healthy).float().mean() > 0.97


def test_inputs_are_served_one_at_a_time_or_not_at_all(members, blobs):
    (x, y), healer = blobs, Healer(members[0], blobs[0], **CLASSES)
    assert healer(x[:1], y[0]).shape == healer(x[:1].numpy(), 3).shape == (1, 4)
    assert healer(x[:0]).shape == (0, 4)
    with pytest.raises(InputError, match="batch of one"):
        healer(x[0])


def test_a_pickled_healer_carries_on_alike(members, blobs):
    healer = Healer(members[0], blobs[0], **CLASSES)
    members[0][0].weight.data[:8] = 0
    serve(healer, blobs[0], 5)
    twin = pickle.loads(pickle.dumps(healer))
    assert torch.equal(serve(twin, blobs[0], 5), serve(healer, blobs[0], 5))


def test_a_file_that_does_not_fit_is_refused_and_the_model_is_untouched(members, blobs, tmp_path):
    path, before = tmp_path / "healer.safetensors", copy.deepcopy(members[1])
    Healer(Cluster(members[:1], "median"), blobs[0], **CLASSES).save(path)
    with pytest.raises(InputError, match="judge Median, not Mean"):
        Healer.load(path, members[1])
    with pytest.raises(InputError, match=r"differ at members\.1"):
        Healer.load(path, Cluster(members))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        Healer.load(path, members[1])
    save_file({}, path, {"format": "outlast healer", "version": "4"})
    with pytest.raises(InputError, match="format version 4"):
        Healer.load(path, members[1])
    assert same_weights(members[1], before)


def test_anchors_take_a_byte_a_number_unless_rounding_would_matter(members, blobs):
    x = blobs[0].clone()
    compact = Healer(members[0], x, **CLASSES).storage_bytes
    members[0][0].weight.data[:, 0] = 0
    x[0, 0] = 1e6
    assert Healer(members[0], x, **CLASSES).storage_bytes == compact
    x[0, 1] = 3000
    assert Healer(members[0], x, **CLASSES).storage_bytes == compact + 3 * x.numel() - 2 * 8 * 4


def test_a_nan_input_or_a_bad_label_harms_nothing(members, blobs):
    (x, y), model = blobs, members[0]
    healer = Healer(Cluster(members), x, **CLASSES)
    model[0].weight.data[:12] = 0
    broken = x[:64].clone()
    broken[3, 0] = float("nan")
    for _ in range(8):
        assert healer(broken).isfinite().all(1).sum() == 63
    with pytest.raises(InputError, match="4 classes, numbered from 0"):
        healer(x[:64], y[:64] + 1)
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "ranking"}, "Unknown task"),
        ({"task": None}, "Pass task"),
        ({"model": nn.LSTMCell(8, 3)}, "several outputs"),
        ({"feedback": "sharp"}, "anchors, paper"),
        ({"anchors": 3}, "at least 8 anchors"),
        ({"rule": outlast.Adam()}, "sizes its own steps"),
        ({"feedback": "paper", "rule": outlast.Adam(clip=2)}, "plain steps"),
        ({"inputs": torch.full((9, 8), float("nan"))}, "NaN"),
        ({"model": nn.Linear(8, 2).requires_grad_(False)}, "requires_grad_"),
    ],
)
def test_bad_settings_name_their_cause(change, message, members, blobs):
    with pytest.raises(InputError, match=message):
        Healer(**{"model": members[0], "inputs": blobs[0], **CLASSES} | change)


def protected(member, blobs, method):
    flips = Wear("bitflip", when=Exactly(fraction=1e-3))
    return outlast.harden(member, blobs, flips, method, runs=2, jobs=outlast.Jobs(1)).model


@pytest.mark.parametrize("method", ["spare-bits", "secded", "guard-weights"])
def test_a_protected_model_heals_as_a_plain_one_does(method, members, blobs):
    x, found = blobs[0], []
    healthy = members[0](x)
    for model in (copy.deepcopy(members[0]), protected(members[0], blobs, method)):
        healer = Healer(model, x, task="classification")
        with outlast.unsealed(model):
            model[0].weight.data[:, ::2] = 0
        damaged = agreement(healer.answer(x), healthy)
        serve(healer, x, 60)
        found.append(agreement(healer.answer(x), healthy))
        assert found[-1] > damaged + 0.03
    assert found[1] == pytest.approx(found[0], abs=0.03)


@pytest.mark.parametrize("method", ["spare-bits", "guard-weights"])
def test_a_restart_cannot_drop_the_protection(method, members, blobs, tmp_path):
    tough = protected(members[0], blobs, method)
    outlast.save(tough, tmp_path / "model.safetensors")
    Healer(tough, blobs[0], task="classification").save(tmp_path / "healer.safetensors")
    with pytest.raises(InputError, match="lacks the codes or guards"):
        Healer.load(tmp_path / "healer.safetensors", members[0])
    resumed = Healer.load(tmp_path / "healer.safetensors", outlast.load(tmp_path / "model.safetensors"))
    assert torch.equal(resumed.answer(blobs[0]), tough(blobs[0]))


@pytest.mark.parametrize("fault", ["dead", "stuck", "noise", "bitflip"])
def test_a_restart_can_be_rehearsed_under_damage(fault, members, blobs, tmp_path):
    x, first, second = blobs[0], copy.deepcopy(members[0]), copy.deepcopy(members[0])
    schedule = Wear(fault, when=Exactly(60)).sample(first)
    healer = Healer(first, x, task="classification")
    with damage(first, schedule):
        serve(healer, x, 5)
        healer.save(tmp_path / "healer.safetensors")
        serve(healer, x, 5, first=5)
        unbroken = healer.answer(x)
    with damage(second, schedule):
        resumed = Healer.load(tmp_path / "healer.safetensors", second)
        serve(resumed, x, 5, first=5)
        torch.testing.assert_close(resumed.answer(x), unbroken, atol=1e-3, rtol=1e-3)


def test_answering_is_not_counted_as_work_even_if_it_mends(members, blobs):
    x, model = blobs[0], members[0]
    healer = Healer(model, x, **CLASSES)
    model[2].weight.data[0, 0] = torch.inf
    assert healer.answer(x).isfinite().all()
    assert healer.work.forward == 0
    model[2].weight.data[0, 0] = torch.inf
    healer(x[:10])
    assert healer.work.forward == 20


def test_threads_get_right_answers_from_a_model_left_in_training_mode(members, blobs):
    x, model = blobs[0][:64], nn.Sequential(members[0], nn.BatchNorm1d(4), nn.Dropout(0.5)).eval()
    right, healer = model(x), Healer(model.train(), blobs[0], **CLASSES)
    with ThreadPoolExecutor(4) as threads:
        assert all(torch.equal(answer, right) for answer in threads.map(healer, [x] * 400))
    assert not model[1].running_mean.any()


def test_threads_heal_as_one_caller_does(members, blobs):
    x, models = blobs[0][:64], [copy.deepcopy(members[0]) for _ in range(2)]
    for model, count in zip(models, (1, 4), strict=True):
        healer = Healer(model, blobs[0], **CLASSES)
        model[0].weight.data[:12] = 0
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(healer, [x] * 60))
    assert same_weights(*models)
    assert models[0][0].weight[:12].any()


@pytest.mark.parametrize("taught", [False, True])
def test_an_outlier_among_the_live_inputs_spoils_no_other_row(taught, members, blobs):
    x, errors = blobs[0], []
    healthy = members[0](x).detach()
    for value in 0, -9999:
        model, live = copy.deepcopy(members[0]), x.clone()
        live[3::64, 2] = value
        healer = Healer(model, x, task="regression")
        with damage(model, Wear("dead", when=Exactly(fraction=0.3)).sample(model)):
            serve(healer, live, 120, healthy if taught else None)
            errors.append(((model(x) - healthy).square().mean() / healthy.var()).item())
    assert errors[1] < errors[0] + 0.01 < 0.05


def test_a_recurrent_layer_heals_without_its_dropout():
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    torch.manual_seed(0)
    model, x = Recurrent(3, 8, 2, batch_first=True, dropout=0.9).eval(), torch.randn(256, 4, 3)
    healthy, healer = model(x).detach(), Healer(model, x, task="regression")
    serve(healer, x, 10)
    assert healer.work.backward == 0
    model.weight_ih_l1.data[:, :4] = 0
    before = (model(x) - healthy).square().mean()
    serve(healer, x, 60)
    assert (model(x) - healthy).square().mean() < before / 10
    assert (model.training, model.dropout) == (False, 0.9)
