"""An ordinary Flower `NumPyClient`, on scikit-learn's copy of the UCI digits (Alpaydin and Kaynak).

It imports nothing from Fedwarden.
"""

import numpy as np
from flwr.app import Context
from flwr.client import ClientApp, NumPyClient
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split


class DigitsClient(NumPyClient):
    def __init__(self, partition_id: int, partition_count: int) -> None:
        x, y = load_digits(return_X_y=True)
        rows = slice(partition_id, None, partition_count)
        self.x, self.x_test, self.y, self.y_test = train_test_split(
            x[rows] / 16, y[rows], random_state=0
        )
        self.model = LogisticRegression(warm_start=True)
        self.model.classes_ = np.arange(10)

    def fit(self, parameters, config):
        self.model.coef_, self.model.intercept_ = parameters
        self.model.fit(self.x, self.y)
        metrics = {"accuracy": self.model.score(self.x, self.y)}
        return [self.model.coef_, self.model.intercept_], len(self.y), metrics

    def evaluate(self, parameters, config):
        self.model.coef_, self.model.intercept_ = parameters
        loss = log_loss(self.y_test, self.model.predict_proba(self.x_test), labels=range(10))
        return loss, len(self.y_test), {"accuracy": self.model.score(self.x_test, self.y_test)}


def client_fn(context: Context):
    config = context.node_config
    return DigitsClient(config["partition-id"], config["num-partitions"]).to_client()


app = ClientApp(client_fn)
