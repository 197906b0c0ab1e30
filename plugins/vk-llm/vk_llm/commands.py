"""`vkcore generate` and `vkcore chat`.

`vkcore --help` imports this module, so modules that are slow to import are imported inside the commands.
"""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from vk_llm import console
from vk_llm.errors import ContextFull, failing_as
from vk_llm.recipe import MAX_CONTEXT, MAX_TOKENS, recipe_of
from vk_llm.sampling import Sampling, sampling_of
from vkcore import VkcoreError

_LARGER_CONTEXT = "pass a larger --context, if the model allows one"


class Quantize(StrEnum):
    int4 = "int4"
    int8 = "int8"
    none = "none"


class Precision(StrEnum):
    fp16 = "fp16"
    fp32 = "fp32"


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name, a folder, FILE.gguf, or OWNER/NAME:Q4_K_M.")
]
Quantization = Annotated[Quantize, typer.Option(help="Store float weights in 4 or 8 bits.")]
Activations = Annotated[
    Precision | None,
    typer.Option(help="The type of activations and the KV cache.  [default: fp32; fp16 if quantized or 16-bit GGUF]"),
]
Calibrate = Annotated[
    bool, typer.Option("--calibrate", help="Quantize more accurately, and slowly, on text that the model writes.")
]
Lora = Annotated[Path | None, typer.Option(metavar="FOLDER", help="Apply the PEFT LoRA adapter in this folder.")]
MaxTokens = Annotated[int, typer.Option(min=0, help="The most tokens in a reply.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopK = Annotated[int, typer.Option(help="Draw from only this many of the likeliest tokens; 0 for all.")]
TopP = Annotated[float, typer.Option(help="Draw from only the likeliest tokens whose chances add up to this.")]
MinP = Annotated[float, typer.Option(help="Leave out tokens whose chance is below this share of the likeliest's.")]
Penalty = Annotated[float, typer.Option(help="Above 1, tokens that the text already has become less likely.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End the reply ahead of this text. Repeatable.")]
Schema = Annotated[Path | None, typer.Option(metavar="FILE", help="Reply only with JSON that fits this schema.")]
TemplateOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="A variable for the chat template, as in enable_thinking=false. Repeatable."
    ),
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.  [default: random]")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Context = Annotated[
    int | None,
    typer.Option(
        min=1, max=MAX_CONTEXT, help="Tokens of prompt and reply together.  [default: 4096, or the model's limit]"
    ),
]
Device = Annotated[str | None, typer.Option(help="An index or part of a name, as `vkcore devices` lists them.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")]


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Read from stdin if absent or -.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from this file.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    quantize: Quantization = Quantize.none,
    max_tokens: MaxTokens = MAX_TOKENS,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    system: System = None,
    context: Context = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    precision: Activations = None,
    calibrate: Calibrate = False,
    lora: Lora = None,
    stop: Stop = None,
    min_p: MinP = 0.0,
    repetition_penalty: Penalty = 1.0,
    json_schema: Schema = None,
    template_option: TemplateOption = None,
) -> None:
    """Stream a language model's answer to one prompt."""
    from vk_llm import store
    from vk_llm.llm import LLM
    from vk_llm.seq2seq.layout import Description
    from vk_llm.terminal_replies import Replies

    sampling, text = _sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed), _prompt(prompt, prompt_file)
    recipe = recipe_of(model, quantize, context, trust_remote_code, precision, calibrate, lora)
    schema, variables = _schema(json_schema), _template_variables(template_option)
    templated = "--system" if system is not None else "--template-option" if variables else ""
    if raw and templated:
        raise VkcoreError(f"{templated} needs the chat template, which --raw skips. Leave one of them out.")
    entry = store.find_or_build(recipe, device)
    codec = entry.codec
    if not (raw or codec.chat_template):
        if templated:
            raise VkcoreError(f"{model} has no chat template. Leave out {templated}.")
        if not Description.read(entry.metadata):
            console.note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    try:
        if raw:
            ids = codec.encode(text, context=entry.context)
        else:
            messages = [*_opening(system), {"role": "user", "content": text}]
            ids = codec.encode_chat(messages, context=entry.context, options=variables)
    except ContextFull as error:
        raise VkcoreError(f"{error} Shorten it, or {_LARGER_CONTEXT}.") from error
    with LLM._around(store.load(recipe, entry, device), codec) as llm:
        replies = Replies(llm, max_tokens, sampling, stop or [], schema)
        llm.prepare(len(ids))
        try:
            replies.show(ids, continues=raw)
        except ContextFull as error:
            raise VkcoreError(f"{error} Shorten the prompt, or {_LARGER_CONTEXT}.") from error
        finally:
            # Only a terminal gets a final line end. A file or pipe gets exactly the model's text.
            print(file=sys.stdout if sys.stdout.isatty() else sys.stderr, flush=True)
    console.note(replies.summary)


def chat(
    model: Model,
    quantize: Quantization = Quantize.none,
    max_tokens: MaxTokens = MAX_TOKENS,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    system: System = None,
    context: Context = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    precision: Activations = None,
    calibrate: Calibrate = False,
    lora: Lora = None,
    stop: Stop = None,
    min_p: MinP = 0.0,
    repetition_penalty: Penalty = 1.0,
    json_schema: Schema = None,
    template_option: TemplateOption = None,
) -> None:
    """Talk with a language model, one line a turn."""
    from vk_llm import store
    from vk_llm.llm import LLM
    from vk_llm.terminal_replies import Replies

    sampling = _sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
    recipe = recipe_of(model, quantize, context, trust_remote_code, precision, calibrate, lora)
    schema, variables = _schema(json_schema), _template_variables(template_option)
    entry = store.find_or_build(recipe, device)
    if not entry.codec.chat_template:
        raise VkcoreError(f"{model} has no chat template. Use `vkcore generate`, or an instruction-tuned model.")
    history = _opening(system)
    with LLM._around(store.load(recipe, entry, device), entry.codec) as llm:
        replies = Replies(llm, max_tokens, sampling, stop or [], schema)
        llm.prepare()
        console.note("/clear starts over, /exit or Ctrl-D leaves, and Ctrl-C stops a reply.")
        for line in console.read_turns():
            if line == "/exit":
                return
            if line == "/clear":
                history = _opening(system)
                continue
            question, replies.text, problem = {"role": "user", "content": line}, "", ""
            try:
                replies.show(llm.codec.encode_chat([*history, question], context=llm.context, options=variables))
            except ContextFull as error:
                problem = f"{error} Type /clear to start over, or {_LARGER_CONTEXT}."
            except KeyboardInterrupt:
                problem = "Stopped."
            console.show("\n")
            console.note(problem or replies.summary)
            if replies.text or not problem:
                history += [question, {"role": "assistant", "content": replies.text}]


def _sampling(temperature: float, top_k: int, top_p: float, min_p: float, penalty: float, seed: int | None) -> Sampling:
    sampling = sampling_of(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty, seed=seed
    )
    if temperature == 0 and (top_k or top_p < 1 or min_p):
        console.note("--top-k, --top-p and --min-p change nothing until --temperature is above 0.")
    return sampling


def _schema(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    with failing_as(f"Cannot read the schema in {path}", "Give a file that holds a JSON schema."):
        if not isinstance(schema := json.loads(path.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    return schema


def _template_variables(options: list[str] | None) -> dict[str, Any]:
    """A value that is valid JSON, or is True or False, counts as that. Any other is text."""
    variables = {}
    for option in options or ():
        name, equals, value = option.partition("=")
        if not (equals and name.isidentifier()):
            raise VkcoreError(f"--template-option takes NAME=VALUE, such as enable_thinking=false; got {option!r}.")
        try:
            variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except (ValueError, RecursionError):
            variables[name] = value
    return variables


def _prompt(prompt: str | None, path: Path | None) -> str:
    if path and prompt is not None:
        raise VkcoreError("There are two prompts. Give either PROMPT or --prompt-file.")
    if path == Path("-"):
        prompt, path = "-", None
    if prompt is None and not path and console.stdin().isatty():
        raise VkcoreError("There is no prompt. Give PROMPT or --prompt-file, or pipe it in.")
    if prompt is None or prompt == "-":
        text = console.read_prompt(path)
    else:  # an argument may come from "$(cat FILE)", and so hold a file's BOM and line ends
        text = prompt.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").removesuffix("\r")
    if not text.strip():
        raise VkcoreError("The prompt is empty. Give some text.")
    return text


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
