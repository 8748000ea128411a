"""`serve`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from embertier.api.values import as_path, check_name
from embertier.cli import options, output, ranks
from embertier.cli.options import named, option
from embertier.cli.streams import HpsKeys, KafkaConfig, Topic
from embertier.errors import BadValueError
from embertier.store.options import Options, default_threads, parse_budget
from embertier.store.system.locations import is_bucket, joined_url, split_url

if TYPE_CHECKING:
    from embertier.serve.settings import Model, Settings

_NETWORK, _LIMITS, _KAFKA, _HPS, _MISSES = "Network", "Limits", "Kafka", "HPS", "Misses"
_MODULE, _USUAL_THRESHOLD = "Your own module", 0.9


def _hps_models(
    path: Path, store_dir: Path | None, ram: int | None, gpu: int | None, skips: bool
) -> list["Model"]:
    from embertier.compat import hps_stores
    from embertier.compat.hps_config import read_config
    from embertier.serve.settings import Model

    config = read_config(path)
    hps_stores.report_unused(config, skips)
    caches, folder = hps_stores.caches(config, ram, gpu), hps_stores.store_dir_of(config, store_dir)
    return [
        Model(
            model.name,
            str(hps_stores.imported(model, folder, cache["ram"])),
            cache,
            [table.name for table in model.tables],
            model.hit_rate_threshold,
            config.brokers,
            {"hps_keys": config.key_type},
            warm_share=hps_stores.warm_share(config, model),
        )
        for model, cache in zip(config.models, caches, strict=True)
    ]


def _attributes(given: list[str]) -> dict[str, str]:
    if bad := [text for text in given if "." not in text]:
        raise BadValueError(
            f"--shard-by takes a table and its attribute, as item.year, not {bad[0]!r}"
        )
    return {table: name for table, _, name in (text.rpartition(".") for text in given)}


def _token(file: Path | None) -> str | None:
    token = file.read_text("utf-8-sig", "replace") if file else os.environ.get("EMBERTIER_TOKEN")
    token = token and token.strip()
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise BadValueError("the token must be one line of ASCII, and not empty")
    return token


def serve(
    path: Annotated[
        str | None, Argument(metavar="[STORE]", help="The store's folder, or a snapshot's URL.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The model's name.", show_default="the folder's")
    ] = None,
    at: options.At = None,
    workers: Annotated[int, Option(min=1, max=256, help="Processes, which share the budgets.")] = 1,
    remote: Annotated[
        str | None,
        Option(metavar="URL", envvar="EMBERTIER_REMOTE", help="A Redis to cache rows in."),
    ] = None,
    host: Annotated[str, option(_NETWORK, "The address to listen on.", "127.0.0.1")] = "127.0.0.1",
    port: Annotated[int, option(_NETWORK, "For HTTP; 0 picks one.", 8000, min=0, max=65535)] = 8000,
    grpc_port: Annotated[
        int | None,
        option(_NETWORK, "For gRPC.", "8001 with port 8000, or else a free one", min=0, max=65535),
    ] = None,
    token_file: Annotated[
        Path | None, option(_NETWORK, "A bearer token; or EMBERTIER_TOKEN.")
    ] = None,
    tls_cert: Annotated[Path | None, option(_NETWORK, "A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, option(_NETWORK, "Its PEM key.")] = None,
    max_request: Annotated[str, option(_LIMITS, "Bytes in a request.", "32MiB")] = "32MiB",
    max_keys: Annotated[int, option(_LIMITS, "Keys in a request.", 1 << 20, min=1)] = 1 << 20,
    max_k: Annotated[int, option(_LIMITS, "Hits for a query.", 10_000, min=1)] = 10_000,
    max_queue: Annotated[int, option(_LIMITS, "Waiting requests in a worker.", 1024, min=1)] = 1024,
    max_memory: Annotated[
        str | None,
        option(
            _LIMITS, "Bytes that a worker's requests hold.", "32 times --max-request, 1GiB or more"
        ),
    ] = None,
    client_timeout: Annotated[
        float, option(_LIMITS, "Seconds that a client may stall.", 15, min=0.1, max=86_400)
    ] = 15,
    skip_misses: Annotated[
        bool, named("--skip-misses", _MISSES, "Give defaults for a few misses.")
    ] = False,
    hit_rate_threshold: Annotated[
        float | None,
        option(_MISSES, "Skip misses from this hit rate on.", "0.9, or HPS's", min=0, max=1),
    ] = None,
    brokers: Annotated[
        str | None, named("--kafka", _KAFKA, "Apply updates.", metavar="BROKERS")
    ] = None,
    topic: Topic = None,
    hps_keys: HpsKeys = "int64",
    kafka_config: KafkaConfig = None,
    skip_lost: Annotated[bool, named("--skip-lost", _KAFKA, "Go on past lost updates.")] = False,
    hps_config: Annotated[Path | None, option(_HPS, "Serve this config's models.")] = None,
    store_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where to keep a URL's snapshot, or HPS's models.")
    ] = None,
    shard_by: Annotated[
        list[str] | None, option(ranks.PANEL, "Share out search by TABLE.ATTRIBUTE.", "by hash")
    ] = None,
    timeout: ranks.Timeout = None,
    plan: options.PlanFile = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    module: Annotated[
        str | None,
        option(_MODULE, "A function from the store to a torch module.", metavar="PACKAGE:BUILD"),
    ] = None,
    no_batching: Annotated[
        bool, named("--no-batching", _MODULE, "Give the module one request at a time.")
    ] = False,
) -> None:
    """Serve lookups, search and trained models over HTTP and gRPC, as Triton's clients expect."""
    from embertier.serve import processes
    from embertier.serve.settings import Limits, Model, Settings

    url = joined_url(*split_url(path)) if is_bucket(path) else None
    has_stray_flags = (model or at or plan or module) if hps_config else store_dir and not url
    if bool(path) == bool(hps_config) or has_stray_flags:
        raise BadValueError(
            "give a STORE, with any --model, --at, --plan and --module; or --hps-config. "
            "--store-dir goes with that, or with a URL"
        )
    if url and not store_dir:
        raise BadValueError("a URL is served from a local copy; name its folder with --store-dir")
    folder = store_dir if url else as_path(path) if path else None
    if module is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+", module):
        raise BadValueError(
            f"--module takes a module and its function, as a.b:build, not {module!r}"
        )
    if no_batching and not module:
        raise BadValueError("--no-batching goes with --module")
    if at and brokers:
        raise BadValueError("--at serves a tag, which updates from --kafka would never move")
    processes.log_to_stderr()
    request_bytes = min(parse_budget(max_request, "--max-request"), 2**31 - 1)
    memory_bytes = max(32 * request_bytes, Limits.memory_bytes)
    if max_memory:
        memory_bytes = parse_budget(max_memory, "--max-memory")
        request_bytes = min(request_bytes, memory_bytes // 4)  # a larger one could not be decoded
    limits = Limits(request_bytes, max_keys, max_k, max_queue, memory_bytes, client_timeout)
    ram_bytes = parse_budget(ram, "ram") if ram else None
    gpu_bytes = parse_budget(gpu, "gpu") if gpu else None
    skips, token = skip_misses or hit_rate_threshold is not None, _token(token_file)
    sharing = ranks.given({"shard_by": _attributes(shard_by or []), "timeout": timeout})
    if ranks.is_launched() and (hps_config or module or skips or workers > 1):
        raise BadValueError(
            "--hps-config, --module, --workers and skipped misses are not for several ranks"
        )
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if ranks.is_launched() else 1
    if hps_config:
        models = _hps_models(hps_config, store_dir, ram_bytes, gpu_bytes, skips)
    elif folder:
        check_name(
            name := model or (url.rpartition("/")[2] if url else folder.resolve().name), "model"
        )
        chosen = Options(ram_bytes, gpu_bytes, None, None, plan, threads)
        opening: dict[str, Any] = {
            "ram": chosen.ram_bytes // (1 if ram_bytes or chosen.plan.ram else neighbours),
            "gpu": chosen.gpu_bytes or None,
            "at": None if url else at,
            "placement": plan and str(plan),
        }
        source = {"hps_keys": hps_keys}
        models = [Model(name, str(folder), opening, None, _USUAL_THRESHOLD, None, source)]
        models[0].module, models[0].joins_requests = module, not no_batching
        models[0].url, models[0].url_tag = url, at
    for served in models:
        served.options["threads"] = threads or max(default_threads() // neighbours, 1)
        served.options["remote"] = remote or served.options.get("remote")
        threshold = served.hit_rate_threshold if hit_rate_threshold is None else hit_rate_threshold
        served.hit_rate_threshold = threshold if skips else None
        served.brokers = brokers or served.brokers
        if not served.brokers and (topic or kafka_config or skip_lost):
            raise BadValueError("--topic, --kafka-config and --skip-lost go with --kafka")
        if served.brokers:
            from embertier.stream import kafka

            kafka.check_hps_keys(hps_keys)
            served.source["topic"] = topic and kafka.check_topic(topic)
            served.source["config"] = kafka.read_settings(kafka_config)
            served.source |= {"hps": served.name, "skip_lost": skip_lost}
    if ranks.is_launched():
        from embertier.serve.ranks import follow

        models[0].ranks = sharing
        if not ranks.is_first():
            return follow(models[0])
    if grpc_port is None:
        grpc_port = 8001 if port == 8000 else 0
    files = (str(file) if file else None for file in (tls_cert, tls_key))
    settings = Settings(models, host, port, grpc_port, workers, limits, token, *files)
    return processes.serve(settings, lambda chosen: _announce(chosen, as_json), output.transfer)


def _announce(settings: "Settings", as_json: bool) -> None:
    from embertier.serve.worker import address

    names = [model.name for model in settings.models]
    host, port, grpc_port = settings.host, settings.port, settings.grpc_port
    web = f"{'https' if settings.certificate else 'http'}://{address(host, port)}"
    line = f"Serving {', '.join(names)} on {web}, and gRPC on {address(host, grpc_port)}."
    result = {"models": names, "host": host, "port": port, "grpc_port": grpc_port}
    output.show(as_json, result, line)
    sys.stdout.flush()
