"""Read a TOML file that a person wrote."""

import os
import tomllib
from typing import Any

from onbudget.core.errors import ConfigError

MAX_BYTES = 1024 * 1024


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path}: the file is over the limit of 1 MiB.")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: TOML must be UTF-8. Save the file in that encoding.") from None
    except RecursionError:
        raise ConfigError(f"{path}: its values are nested too deeply.") from None
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(
            f'{path}: not valid TOML: {error}. Text and durations need quotes, as in "800ms".'
        ) from None
