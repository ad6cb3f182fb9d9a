"""Read a TOML file that a person wrote."""

import os
import re
import tomllib
import unicodedata
from typing import Any

from onbudget.errors import ConfigError

MAX_SIZE = 1024 * 1024


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: TOML must be UTF-8. Save the file in that encoding.") from None
    if len(text) > MAX_SIZE:
        raise ConfigError(f"{path}: the file is over the limit of 1 MiB.")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path}: its values are nested too deeply.") from None
    except ValueError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}. {_advice(text, error)}") from None


def _advice(text: str, error: ValueError) -> str:
    place = re.search(r"line (\d+), column (\d+)", str(error))
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :] if place else ""
    if not rest[:1].isascii():  # Such a character was probably pasted, and is hard to see.
        name = unicodedata.name(rest[0], "stray character").lower()
        return f"There is a {name} there. Retype it."
    if rest.startswith("```"):
        return "Remove the lines of backticks."
    return 'Text and durations need quotes, as in "800ms".'
