"""The same app as a Ray Serve deployment, with all the models in each replica. replicas.yaml deploys it."""

import gc
import os

import ray
from fastapi import FastAPI
from ray import serve
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamita.server.logs import start_logging
from llamita.server.settings import Settings


@serve.deployment(name="llamita")
@serve.ingress()
class Replica:
    def __init__(self) -> None:
        # Imported here, so that the process that deploys loads no torch.
        from llamita.server.http.app import create_app
        from llamita.server.loading.engines import load_models
        from llamita.server.reload.live_models import LiveModels

        # Ray counts CPUs but does not fence them, so each replica would otherwise take the whole machine.
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        settings = Settings.read({"LLAMITA_THREADS": str(max(1, int(cpus))), **os.environ})
        start_logging(settings)
        self._app = create_app(LiveModels(load_models(settings)), settings)
        self._app.add_middleware(
            _Signature, replica=serve.get_replica_context().replica_id.unique_id
        )
        gc.freeze()  # a full collection over torch's modules would stall every stream

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        """Ray replaces a replica whose check raises."""
        if problem := self._app.state.models.problem():
            raise RuntimeError(problem)


class _Signature:
    """Names the replica in each reply, since stats, metrics and the prefix cache are its own."""

    def __init__(self, app: ASGIApp, replica: str) -> None:
        self._app = app
        self._replica = replica

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_signed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-replica-id"] = self._replica
            await send(message)

        await self._app(scope, receive, send_signed)


app = Replica.bind()  # type: ignore[attr-defined]
