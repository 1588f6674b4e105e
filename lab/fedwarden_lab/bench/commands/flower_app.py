"""A Flower app that returns the arrays that it gets. It runs in Flower's interpreter."""

from typing import Any

from flwr.client import NumPyClient


class EchoClient(NumPyClient):  # type: ignore[misc]
    def fit(self, parameters: list[Any], config: Any) -> Any:
        return parameters, 1, {}
