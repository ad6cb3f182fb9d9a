"""The private names that `onbudget serve` uses in uvicorn, and the check that they exist.

uvicorn has no public way to time out a slow client, to limit the size of headers or to close a
connection gently, so we extend its HTTP protocol. It also cannot accept connections from another
worker, so we run its lifespan and its protocol ourselves.
"""

import asyncio
import re
from importlib import import_module
from typing import Any

from onbudget.errors import ConfigError
from onbudget.private_names import require

OLDEST_UVICORN = (0, 26)
"""Older versions leave `root_path` out of the path of a WebSocket."""

_PROTOCOL = """app connections cycle expect_100_continue flow headers loop parser pipeline root_path
    scope server_state transport ws_protocol_class on_message_begin on_url on_header
    handle_websocket_upgrade _get_upgrade"""


def check_uvicorn() -> None:
    """Raise `ConfigError` if the installed uvicorn is too old, or lacks a name that we use."""
    import uvicorn

    if tuple(map(int, re.findall(r"\d+", uvicorn.__version__)[:2])) < OLDEST_UVICORN:
        raise ConfigError(
            f"onbudget serve needs uvicorn {'.'.join(map(str, OLDEST_UVICORN))} or newer, but "
            f"{uvicorn.__version__} is installed. Run: pip install --upgrade uvicorn"
        )
    try:
        # `asyncio.run` would make `get_event_loop` fail later, when the app is imported.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            require("uvicorn", *runner.run(_sample_objects(uvicorn)))
    except (ImportError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"onbudget serve cannot run on uvicorn {uvicorn.__version__}. {error}"
        ) from None


async def _sample_objects(uvicorn: Any) -> list[tuple[object, str]]:
    """Most of the names are instance attributes, so the check needs one object of each class."""
    http = import_module("uvicorn.protocols.http.httptools_impl")
    config = uvicorn.Config(lambda scope: None, ws="none", log_config=None, workers=1)
    state = import_module("uvicorn.server").ServerState()
    lifespan = import_module("uvicorn.lifespan.on").LifespanOn(config)
    flow = import_module("uvicorn.protocols.http.flow_control").FlowControl(None)
    return [
        (import_module("uvicorn.importer"), "import_from_string ImportFromStringError"),
        (uvicorn.Server(config), "server_state started should_exit handle_exit"),
        (state, "connections tasks total_requests default_headers"),
        (lifespan, "startup shutdown should_exit state"),
        (flow, "read_paused pause_reading resume_reading write_paused drain"),
        (http.HttpToolsProtocol(config, state, {}), _PROTOCOL),
    ]
