"""What answers before the model has loaded."""

from starlette.testclient import TestClient

from llamita.server.http.startup import WaitForModel


def test_the_page_is_served_and_health_says_why_nothing_else_is():
    client = TestClient(WaitForModel())
    assert "<title>llamita</title>" in client.get("/").text
    assert client.get("/health").json()["error"]["code"] == "model_loading"
