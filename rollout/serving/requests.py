"""The bodies that the endpoint takes, and which of their sampling settings it can honour."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator
from pydantic_core import from_json

from rollout.config import MAX_TOP_LOGPROBS, Sampling
from rollout.constraints.constraint import Constraint

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

# These change neither what is drawn nor the form of the answer.
_WITHOUT_EFFECT = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "cache_salt", "priority", "request_id", "detokenize", "routed_experts_prompt_start",
}  # fmt: skip
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Refusal(Exception):
    """An answer in the shape of OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in _WITHOUT_EFFECT}


class Settings(_Body):
    """What both kinds of request may say of sampling."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=MAX_STOPS)] = []
    # A request may only repeat the run's value of these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self, run: Sampling, top_logprobs: int) -> Sampling:
        """Returns the settings of the `run`, with this request's stops. Raises where the two differ otherwise."""
        if self.seed is not None:
            message = "`seed` is refused, as it would give a group's episodes the same draws. Leave it out."
            raise Refusal(message, "seed", "unsupported_parameter")
        asked = {"top_k": self.top_k and max(self.top_k, 0), "logit_bias": self.logit_bias or None}
        allowed = {"top_k": max(run.top_k, 0), "presence_penalty": 0, "frequency_penalty": 0}
        for name in _FIXED:
            value, own = asked.get(name, getattr(self, name)), allowed.get(name, getattr(run, name, None))
            if value is not None and value != own:
                raise Refusal(
                    f"`{name}` is {value!r:.60}, but this run samples with {own!r:.60}, and another value would bias "
                    "training. Leave it out, or change the run's setting.",
                    name,
                    "unsupported_value",
                )
        if not (self.stop or self.stop_token_ids or top_logprobs):
            return run
        stops = {"stop": [*run.stop, *self.stop], "stop_token_ids": [*run.stop_token_ids, *self.stop_token_ids]}
        return replace(run, top_logprobs=top_logprobs, **stops)  # type: ignore[arg-type]


_FIXED = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "ignore_eos",
)  # fmt: skip


class Function(BaseModel):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _parsed(cls, arguments: Any) -> Any:
        """Clients send JSON text, and chat templates take a dict."""
        try:
            return from_json(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            return arguments


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    prefix: bool | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"the endpoint takes only text, not {part!r:.60}")
        return "\n".join(part["text"] for part in content)


class JsonSchema(BaseModel):
    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema.model_validate({})

    def constraint(self) -> Constraint | None:
        return None if self.type == "text" else Constraint(json=self.json_schema.content or {"type": "object"})


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(Settings):
    model: str | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # vLLM's additions.
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def continues(self) -> bool:
        """Whether the reply goes on with the last message."""
        return self.continue_final_message or bool(self.messages[-1].prefix)

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


class GenerateSettings(Settings):
    logprobs: TopCount | None = None
    skip_special_tokens: bool = False  # the answer has no text


class GenerateRequest(_Body):
    """That of vLLM's `/inference/v1/generate`."""

    model: str | None = None
    token_ids: Annotated[list[StrictInt], Field(min_length=1)]
    sampling_params: GenerateSettings = GenerateSettings()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False  # they always are
