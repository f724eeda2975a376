"""The providers' APIs, by path: bodies in, and bodies and stream events out."""

from collections.abc import Callable

from reef_jax.core.endpoint import Json
from reef_jax.dialects.bodies import Call, Dialect
from reef_jax.dialects.chat import ChatCompletions
from reef_jax.dialects.completions import Completions
from reef_jax.dialects.messages import Messages
from reef_jax.dialects.responses import Responses

DIALECTS: dict[str, Callable[[Json, Call], Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
