"""Speech to text with Whisper models: `Transcriber`, and `vkcore transcribe`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vk_transcribe.transcriber import Transcriber

__all__ = ["Transcriber"]


def __getattr__(name: str) -> Any:
    """`vkcore --help` imports this package, and must not wait for NumPy or FFmpeg."""
    if name != "Transcriber":
        raise AttributeError(f"module 'vk_transcribe' has no attribute {name!r}")
    from vk_transcribe.transcriber import Transcriber

    return Transcriber
