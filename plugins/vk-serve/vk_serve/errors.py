"""Refusals, in the shape of OpenAI's errors."""

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, status, param, code)  # all of them, so that it can be pickled
        self.message, self.status, self.param, self.code = message, status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})


def queue_is_full() -> ApiError:
    return ApiError("The server's queue is full. Try again soon.", 429, code="rate_limit_exceeded")


def engine_stopped(cause: str) -> ApiError:
    return ApiError(f"The engine has stopped: {cause}", 503)
