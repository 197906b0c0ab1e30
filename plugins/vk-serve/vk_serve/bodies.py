"""What the bodies of requests may hold."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from vk_serve import limits
from vk_serve.errors import ApiError

# Parameters that clients send and that cannot change a reply.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "keep_alive"),
}
# Parameters that are not supported, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "continue_final_message": (False,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tfs_z": (1,),
    "top_a": (0,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "xtc_probability": (0,),
}
_T = TypeVar("_T")
Items = Annotated[list[_T], Field(fail_fast=True)]  # a long list of wrong items gives one error
Schema = dict[str, Any]


class _Fields(BaseModel):
    """A null stands for the default. Unknown fields are refused, unless they ask for nothing."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in _HARMLESS and value not in _NEUTRAL.get(name, ())
        }


class _Labelled(_Fields):
    """Clients add their own labels to these, such as ids and hints for caches. The model never sees them."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(_Fields):
    include_usage: bool = False


class JsonSchema(_Fields):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is enforced either way
    definition: Schema | None = Field(None, alias="schema")


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given exactly when the type is json_schema")
        return self

    @property
    def wanted(self) -> Schema | None:
        """The schema that the answer must fit, or None for free text."""
        if self.json_schema and self.json_schema.definition is not None:
            return self.json_schema.definition
        return None if self.type == "text" else {"type": "object"}


Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]


class Body(_Fields):
    """What both kinds of completion take."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.CHOICES)
    max_tokens: int = Field(-1, ge=-1)  # -1 is no limit
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # -1 and 0 are no limit
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"))
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Annotated[Items[Stop], Field(max_length=limits.STOP_STRINGS)] | Stop = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int = Field(16, ge=-1)
    logprobs: Annotated[int, Field(ge=0, le=20)] | Literal[False] = False


class TextPart(_Labelled):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class CalledFunction(_Labelled):
    name: str
    arguments: str | Schema = ""


class ToolCall(_Labelled):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Labelled):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] | str = Field("", validation_alias=AliasChoices("content", "refusal"))
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for name in ("audio", "images", "function_call", "prefix", "partial"):
                if fields.get(name):
                    raise ValueError(f"{name} is not supported in a message")
            if fields.get("content") is None and fields.get("role") != "assistant":
                raise ValueError("a message needs a role and content")
        return fields


class Function(_Labelled):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(_Labelled):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Body):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}


class EmbeddingBody(_Fields):
    model: str = ""
    input: str | Items[str] | Items[int] | Items[Items[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool | None = None


_B = TypeVar("_B", bound=_Fields)


def parse(kind: type[_B], data: bytes) -> _B:
    try:
        fields = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(f"The body is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError) -> ApiError:
    # Each member of a union has its own complaint. The one that got furthest is the most telling.
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    problem = max(problems, key=lambda problem: (len(problem["loc"]), not problem["type"].endswith("_type")))
    param = ".".join(str(step)[:64] for step in problem["loc"] if not _names_a_type(str(step)))
    if problem["type"] == "extra_forbidden":
        return ApiError(f"{param} is not supported. Leave it out.", param=param, code="unsupported_parameter")
    if ".content." in param and param.endswith(".type"):
        return ApiError(f"{param}: a message may hold only text. Leave out images, audio and files.", param=param)
    return ApiError(f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param=param)


def _names_a_type(step: str) -> bool:
    """Pydantic puts the member of a union that it tried into an error's path."""
    return "[" in step or step in ("str", "int", "constrained-str", "constrained-int", "Tool")
