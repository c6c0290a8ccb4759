"""Wrote the files in format-1, with Outlast at commit f6c4728. They are never written again."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import outlast

FOLDER = Path(__file__).with_name("format-1")
SERIAL = outlast.Jobs(workers=1)
FLIPS = outlast.Wear("bitflip", on="parameters", when=outlast.Exactly(fraction=0.001))
PROTECTIONS = ["spare-bits", "secded+scrub", "guard-weights", "guard-activations"]


def dense(*ending):
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3), *ending).eval()


def models(x):
    yield "plain", nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3)).eval()
    for methods in PROTECTIONS:
        settings = {"task": "classification", "horizon": 1000, "runs": 2, "jobs": SERIAL}
        model = outlast.harden(dense(), x, FLIPS, methods, **settings).model
        model[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 30  # Only the protection gives sane outputs.
        yield methods, model
    table = outlast.load_data("iris")
    for name, data in {
        "cluster": table,
        "regression-cluster": (table.inputs, table.inputs[:, :2] * 50),
    }.items():
        strategy = outlast.Strategy.named("vote", judge="weighted")
        yield name, outlast.lifetime(2, data, strategies=[strategy], runs=1, jobs=SERIAL).model("vote")


def healers(x):
    flat = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    yield "logits", outlast.Healer(outlast.Cluster([dense(), dense()], "weighted"), x, task="classification")
    yield "probabilities", outlast.Healer(dense(nn.Softmax(-1)), x, task="classification")
    yield "multilabel", outlast.Healer(dense(), x, task="multilabel")
    yield "regression", outlast.Healer(dense(), x, task="regression")
    yield "flat", outlast.Healer(flat, x, task="regression")
    for name, rule in {"paper": None, "paper-backprop": outlast.Backprop(0.05, 0.5)}.items():
        cluster = outlast.Cluster([dense(), dense()])
        yield name, outlast.Healer(cluster, x, task="classification", feedback="paper", rule=rule)


def main():
    torch.manual_seed(0)
    x, tokens = torch.randn(128, 4), torch.randint(20, (4, 5))
    expected = {"x": x, "tokens": tokens}
    for name, model in models(x):
        outlast.save(model, FOLDER / f"model-{name}.safetensors")
        expected[f"model-{name}"] = model(x[:16]).detach()
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, hidden_dim=8, n_layers=1, n_heads=2, max_position_embeddings=8
    )
    config.initializer_range = 0.5
    bert = transformers.DistilBertForSequenceClassification(config).eval()
    outlast.save(bert, FOLDER / "model-transformers.safetensors")
    expected["model-transformers"] = bert(tokens).logits.detach()

    for name, healer in healers(x):
        expected[f"healer-{name}-healthy"] = healer.answer(x[:16])
        for weight in healer.cluster.parameters():
            weight.data.view(-1)[::5] = 0
        for _ in range(3):
            healer(x[:64])
        healer.save(FOLDER / f"healer-{name}.safetensors")
        expected[f"healer-{name}"] = healer.answer(x[:16])

    model = outlast.load(FOLDER / "model-plain.safetensors")
    faults = ["stuck", "weakened", "noise", "drift", "bitflip", "stuckbit"]
    wears = [outlast.Wear(fault, when=outlast.Exactly(3)) for fault in faults]
    schedule = outlast.Wear("dead", on="nodes", when=outlast.Exactly(1)).sample(model, 100)
    for seed, wear in enumerate(wears):
        schedule += wear.sample(model, 100, seed)
    schedule.save(FOLDER / "schedule.csv")
    with outlast.damage(model, schedule) as damaged:
        damaged.advance(100)
        expected["schedule"] = model(x[:16]).detach()
    save_file({name: each.contiguous() for name, each in expected.items()}, FOLDER / "expected.safetensors")

    record = json.loads(outlast.assess(model, x, "dead", exhaustive=True, jobs=SERIAL).to_json())
    (FOLDER / "result.json").write_text(json.dumps(record, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
