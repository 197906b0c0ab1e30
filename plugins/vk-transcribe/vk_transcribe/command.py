"""`vkcore transcribe`.

`vkcore --help` imports this module, so modules that are slow to import are imported inside the command.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from vk_llm import console
from vk_llm.commands import Device, Precision, Quantization, Quantize

from vk_transcribe.transcript import VTT_HEADER, Segment, Transcript, line_of, srt_cue, vtt_cue
from vkcore import VkcoreError


class Format(StrEnum):
    text = "text"
    srt = "srt"
    vtt = "vtt"
    json = "json"


def transcribe(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Whisper model's Hugging Face hub name or folder.")],
    audio: Annotated[Path, typer.Argument(metavar="AUDIO", help="A file of audio or video, or - for stdin.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file, not to stdout.")] = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="What to write.  [default: by the output's suffix, or text]")
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="CODE", help="The spoken language, such as en or de.  [default: detected]")
    ] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write English, whatever is spoken.")] = False,
    quantize: Quantization = Quantize.none,
    precision: Annotated[
        Precision | None, typer.Option(help="The type of activations.  [default: fp32; fp16 if quantized]")
    ] = None,
    device: Device = None,
) -> None:
    """Turn speech into text or subtitles."""
    from vk_transcribe.audio import Recording
    from vk_transcribe.transcriber import Transcriber

    form = form or Format.__members__.get(output.suffix[1:].lower() if output else "", Format.text)
    is_piped = audio == Path("-")
    if is_piped and (sys.stdin is None or sys.stdin.isatty()):
        raise VkcoreError("There is no audio on standard input. Pipe it in, or give a file.")
    # The files are looked at first, since a model can take minutes to download and compile.
    with Recording(sys.stdin.buffer if is_piped else audio) as recording:
        _check_output(output, audio)
        with Transcriber(model, quantize=quantize, precision=precision, device=device) as transcriber:
            began = time.perf_counter()
            with _writer(output) as write:
                with _progress(form, write) as report:
                    is_timed = form != Format.text
                    transcript = transcriber.transcribe(
                        recording, language=language, translate=translate, timestamps=is_timed, progress=report
                    )
                if form == Format.json:
                    write(transcript.json())
                elif form == Format.vtt and not transcript.segments:
                    write(VTT_HEADER)
    found = f"Language: {transcript.language}." if transcript.segments else "No speech was found."
    console.note(f"{found} {transcript.duration:,.1f} s of audio took {time.perf_counter() - began:,.1f} s.")


def _check_output(output: Path | None, audio: Path) -> None:
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise VkcoreError(f"Cannot write {output}. Give --output a file in a folder that exists.")
    if output and output.exists() and audio.exists() and output.samefile(audio):
        raise VkcoreError(f"{output} is the recording itself. Give --output another file.")


@contextmanager
def _writer(output: Path | None) -> Iterator[Callable[[str], None]]:
    """An older file stays until there is something to replace it with, and an interrupted run leaves what it has."""
    if output is None:
        yield console.show
        return
    modes = iter("w")

    def write(text: str) -> None:
        try:
            with output.open(next(modes, "a"), encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise VkcoreError(f"Cannot write {output}: {error.strerror}. Give --output another file.") from error

    yield write
    write("")


@contextmanager
def _progress(form: Format, write: Callable[[str], None]) -> Iterator[Callable[[Transcript, float], None]]:
    """Yields a function that writes the new segments and moves the bar."""
    written = 0
    with console.progress("Transcribing") as advance:

        def report(transcript: Transcript, seconds: float) -> None:
            nonlocal written
            for number, segment in enumerate(transcript.segments[written:], written + 1):
                write(_piece(form, segment, number))
            written = len(transcript.segments)
            advance(round(seconds * 1000), round(transcript.duration * 1000))

        yield report


def _piece(form: Format, segment: Segment, number: int) -> str:
    if form == Format.vtt:
        return VTT_HEADER * (number == 1) + vtt_cue(segment)
    return {Format.text: line_of(segment) + "\n", Format.srt: srt_cue(segment, number), Format.json: ""}[form]
