"""`vkcore generate` and `vkcore chat`.

`vkcore --help` imports this module, so modules that are slow to import are imported inside the commands.
"""

import os
import secrets
import sys
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from vk_llm import console
from vk_llm.errors import ContextFull
from vk_llm.file_source import source_of
from vk_llm.recipe import MAX_CONTEXT, Recipe
from vk_llm.sampling import Sampling
from vkcore import VkcoreError

MAX_TOKENS = 512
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
) -> None:
    """Stream a language model's answer to one prompt."""
    from vk_llm import store
    from vk_llm.session import Session

    sampling, text = _sampling(temperature, top_k, top_p, seed), _prompt(prompt, prompt_file)
    recipe = _recipe(model, quantize, context, trust_remote_code, precision, calibrate, lora)
    if raw and system is not None:
        raise VkcoreError("--system needs the chat template, which --raw skips. Leave one of them out.")
    entry = store.find_or_build(recipe, device)
    codec = entry.codec
    if not (raw or codec.chat_template):
        if system is not None:
            raise VkcoreError(f"{model} has no chat template. Leave out --system.")
        console.note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    try:
        if raw:
            ids = codec.encode(text, context=entry.context)
        else:
            ids = codec.encode_chat([*_opening(system), {"role": "user", "content": text}], context=entry.context)
    except ContextFull as error:
        raise VkcoreError(f"{error} Shorten it, or {_LARGER_CONTEXT}.") from error
    session = Session(store.load(recipe, entry, device, len(ids)), codec, sampling, max_tokens)
    with session.decoder.model, closing(session.reply(ids, continues=raw)) as pieces:
        try:
            for piece in console.with_wait_shown(pieces):
                console.show(piece)
        except ContextFull as error:
            raise VkcoreError(f"{error} Shorten the prompt, or {_LARGER_CONTEXT}.") from error
        finally:
            # Only a terminal gets a final line end. A file or pipe gets exactly the model's text.
            print(file=sys.stdout if sys.stdout.isatty() else sys.stderr, flush=True)
    console.note(session.summary)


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
) -> None:
    """Talk with a language model, one line a turn."""
    from vk_llm import store
    from vk_llm.session import Session

    sampling = _sampling(temperature, top_k, top_p, seed)
    recipe = _recipe(model, quantize, context, trust_remote_code, precision, calibrate, lora)
    entry = store.find_or_build(recipe, device)
    if not entry.codec.chat_template:
        raise VkcoreError(f"{model} has no chat template. Use `vkcore generate`, or an instruction-tuned model.")
    session = Session(store.load(recipe, entry, device), entry.codec, sampling, max_tokens)
    console.note("/clear starts over, /exit or Ctrl-D leaves, and Ctrl-C stops a reply.")
    history = _opening(system)
    with session.decoder.model:
        for line in console.read_turns():
            if line == "/exit":
                return
            if line == "/clear":
                history = _opening(system)
                continue
            question, answer, problem = {"role": "user", "content": line}, "", ""
            try:
                ids = entry.codec.encode_chat([*history, question], context=entry.context)
                with closing(session.reply(ids)) as pieces:
                    for piece in console.with_wait_shown(pieces):
                        answer += piece
                        console.show(piece)
            except ContextFull as error:
                problem = f"{error} Type /clear to start over, or {_LARGER_CONTEXT}."
            except KeyboardInterrupt:
                problem = "Stopped."
                session.forget()
            console.show("\n")
            console.note(problem or session.summary)
            if answer or not problem:
                history += [question, {"role": "assistant", "content": answer}]


def _recipe(
    model: str,
    quantize: Quantize,
    context: int | None,
    trust_remote_code: bool,
    precision: Precision | None,
    calibrate: bool,
    lora: Path | None,
) -> Recipe:
    if calibrate and quantize == Quantize.none:
        raise VkcoreError("--calibrate tunes quantization, and there is none. Add --quantize int4.")
    adapter = lora and Path(os.path.realpath(os.path.expanduser(lora)))
    if adapter and not adapter.is_dir():
        raise VkcoreError(f"{lora} is not a folder. Give --lora the folder that holds adapter_config.json.")
    chosen = precision.value if precision else None
    return Recipe(source_of(model), quantize.value, context, trust_remote_code, chosen, calibrate, adapter)


def _sampling(temperature: float, top_k: int, top_p: float, seed: int | None) -> Sampling:
    sampling = Sampling(temperature, top_k, top_p, secrets.randbits(64) if seed is None else seed)
    if temperature == 0 and (top_k or top_p < 1):
        console.note("--top-k and --top-p change nothing until --temperature is above 0.")
    return sampling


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
