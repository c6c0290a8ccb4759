"""One network."""

from outlast.estimators.tasks import Classifier, Regressor


class MLPClassifier(Classifier):
    """A multi-layer perceptron that standardises its inputs, and can train while its components fail.

    Settings left at None are chosen to suit the table.

    Args:
        hidden: The size of each hidden layer.
        activation: "leaky_relu", "relu", "tanh" or "logistic".
        learning_rate: Where the rate of gradient descent starts. `fit` lowers it in a straight line to 0.
        momentum: The share of each step that carries over to the next.
        weight_decay: This times each weight is added to its gradient.
        epochs: Passes over the table.
        batch_size: Rows in a step. With 1, training runs in the compiled kernel.
        wear: What `outlast.train` takes. Failures that last stay in `network_`, and `schedules_` lists them.
        random_state: Fixes the first weights, the shuffling and the failures.

    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> MLPClassifier(random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """


class MLPRegressor(Regressor):
    """`MLPClassifier` for real targets, which it standardises too. It takes the same arguments."""
