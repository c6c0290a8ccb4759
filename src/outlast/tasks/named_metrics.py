"""Metrics of classes that go by a name, so that a command can ask for one."""

from dataclasses import dataclass

from torch import Tensor

from outlast.errors import require_choice


@dataclass(frozen=True)
class NamedMetric:
    """scikit-learn's AUROC, F1 or IoU, averaged over classes. Of two classes, F1 is that of class 1."""

    __name__: str

    def __post_init__(self) -> None:
        require_choice("metric", self.__name__, ("auroc", "f1", "miou"))

    def __call__(self, probabilities: Tensor, targets: Tensor) -> float:
        from sklearn import metrics

        chances, truth = probabilities.cpu().numpy(), targets.cpu().numpy()
        if self.__name__ == "auroc":
            present = targets.unique().tolist()
            return float(sum(metrics.roc_auc_score(truth == k, chances[:, k]) for k in present)) / len(
                present
            )
        if self.__name__ == "miou":
            return float(metrics.jaccard_score(truth, chances.argmax(1), average="macro"))
        average = "binary" if chances.shape[1] == 2 else "macro"
        return float(metrics.f1_score(truth, chances.argmax(1), average=average, zero_division=0))
