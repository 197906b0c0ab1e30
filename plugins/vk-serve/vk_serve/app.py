"""The routes."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from vk_serve import limits
from vk_serve.backend import Backend, Endpoint
from vk_serve.errors import ApiError
from vk_serve.guard import Access, Guard
from vk_serve.metrics import Metrics
from vk_serve.relay import Relay, refusal


def app_of(backend: Backend, access: Access) -> ASGIApp:
    metrics, model = Metrics(), backend.model
    card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vkcore",
        "max_model_len": model.context,
    }

    async def complete(endpoint: Endpoint, request: Request) -> Response:
        try:
            return Relay(backend.answer(endpoint, await _body(request)), metrics)
        except ApiError as error:
            metrics.count(error.status)
            raise

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        model.check(request.path_params["name"])
        return JSONResponse(card)

    async def health(request: Request) -> Response:
        try:
            await backend.stats()
        except ApiError:  # this route needs no key, so it gives no cause
            raise ApiError("No engine is working.", 503) from None
        return JSONResponse({"status": "ok"})

    async def show_metrics(request: Request) -> Response:
        engines = {}
        with suppress(ApiError):
            engines = await backend.stats()
        return Response(metrics.page(engines), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/completions", partial(complete, "completions"), methods=["POST"]),
        Route("/v1/chat/completions", partial(complete, "chat"), methods=["POST"]),
        Route("/v1/embeddings", partial(complete, "embeddings"), methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/health", health),
        Route("/metrics", show_metrics),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _refused)
    app = Guard(Starlette(routes=routes, exception_handlers=handlers), access)
    if not access.origins:
        return app
    return CORSMiddleware(app, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])


async def _body(request: Request) -> bytes:
    too_large = ApiError(f"The body has more than {limits.BODY_BYTES} bytes. Shorten it.", 413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > limits.BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(f"The body did not arrive within {limits.STALL_SECONDS} seconds.", 408) from None
    return bytes(data)


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = refusal(
            ApiError(f"{error.detail}: {request.method} {request.scope['path']:.200}", error.status_code)
        )
        response.headers.update(error.headers or {})
        return response
    return refusal(error if isinstance(error, ApiError) else ApiError("The server failed. See its log.", 500))
