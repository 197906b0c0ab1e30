"""`vkcore serve`.

`vkcore --help` imports this module, so modules that are slow to import are imported inside the command.
"""

import ipaddress
import re
from typing import Annotated, Any

import typer
from vk_llm import commands, console

from vk_serve import limits
from vkcore import VkcoreError

Host = Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all of this machine's.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 for any free one.")]
Parallel = Annotated[int, typer.Option(min=1, help="The most replies that are generated, or texts embedded, at once.")]
MaxQueue = Annotated[int, typer.Option(min=0, help="The most replies that wait for their turn.")]
CacheTokens = Annotated[int | None, typer.Option(min=1, help="The size of the KV cache that all requests share.")]
ApiKey = Annotated[str | None, typer.Option(envvar="VKCORE_API_KEY", metavar="KEY", help="Require this key.")]
Origins = Annotated[
    list[str] | None, typer.Option(metavar="ORIGIN", help="Let web pages of this origin in; * for all.")
]
Hosts = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A host name by which clients reach the server.")]
Name = Annotated[str | None, typer.Option(help="The model's name in the API.  [default: MODEL]")]
Template = Annotated[
    typer.FileText | None,
    typer.Option(metavar="FILE", encoding="utf-8-sig", help="A Jinja chat template, in place of the model's."),
]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut a text that is too long to embed; do not refuse it.")]
Replicas = Annotated[
    int | None,
    typer.Option(min=1, help="Run this many engines, one on each GPU, with Ray. --device then takes a list."),
]
RayAddress = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run the replicas on this Ray cluster: auto, or HOST:PORT.")
]


def serve(
    model: commands.Model,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    parallel: Parallel = 32,
    max_queue: MaxQueue = limits.QUEUE,
    cache_tokens: CacheTokens = None,
    api_key: ApiKey = None,
    allow_origin: Origins = None,
    allow_host: Hosts = None,
    name: Name = None,
    chat_template: Template = None,
    truncate: Truncate = False,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    quantize: commands.Quantization = commands.Quantize.none,
    precision: commands.Activations = None,
    calibrate: commands.Calibrate = False,
    lora: commands.Lora = None,
    context: commands.Context = None,
    device: commands.Device = None,
    trust_remote_code: commands.Trust = False,
) -> None:
    """Serve a language or embedding model to many users at once, behind OpenAI's API."""
    from vk_serve import server
    from vk_serve.guard import Access
    from vk_serve.loading import Settings, loaded
    from vk_serve.replicas import replicated

    if ray_address is not None and replicas is None:
        raise VkcoreError("--ray-address says where replicas run. Add --replicas N.")
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise VkcoreError("The API key must be visible ASCII characters, with no spaces. Choose another.")
    hosts = [each.lower() for each in (host, *(allow_host or ()))]
    access = Access(api_key, [_origin(origin) for origin in allow_origin or ()], hosts)
    options: dict[str, Any] = {
        "quantize": quantize.value,
        "precision": precision and precision.value,
        "calibrate": calibrate,
        "lora": lora,
        "context": context,
        "trust_remote_code": trust_remote_code,
        "cache_tokens": cache_tokens,
    }
    template = chat_template.read() if chat_template else None
    settings = Settings(model, name or model, parallel, max_queue, template, truncate, options)
    with server.bind(host, port) as listener:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            console.note("Anyone who can reach this machine can use the model. Set --api-key to prevent that.")
        port = listener.getsockname()[1]
        engines = replicated(settings, replicas, device, ray_address, port) if replicas else loaded(settings, device)
        with engines as backend:
            server.run(backend, listener, access)


def _origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise VkcoreError(f"{text!r} is not an origin. Write it as http://localhost:3000, or * for all.")
    return origin
