"""Turns exceptions into HTTP statuses and error bodies."""

from pydantic import ValidationError
from starlette.responses import JSONResponse

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm.request_model import describe_validation_error
from llmdeploy.text.json_values import Json
from llmdeploy.text.prompt_processor import PromptTooLong

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class HttpError(LlmdeployError):
    """A refusal with a particular HTTP status."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


def error_status(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.http_status
    return 400 if isinstance(error, InputError | ValidationError) else 500


def error_body(error: Exception) -> Json:
    """A response body that the clients of both OpenAI and Anthropic can read."""
    status = error_status(error)
    default_type = "invalid_request_error" if status < 500 else "server_error"
    message = describe_validation_error(error) if isinstance(error, ValidationError) else str(error)
    return {
        "type": "error",
        "error": {
            "message": message,
            "type": _ERROR_TYPES.get(status, default_type),
            "param": None,
            "code": "context_length_exceeded" if isinstance(error, PromptTooLong) else None,
        },
    }


def error_response(error: Exception) -> JSONResponse:
    status = error_status(error)
    headers = {"Retry-After": "1"} if status == 429 else None
    return JSONResponse(error_body(error), status_code=status, headers=headers)
