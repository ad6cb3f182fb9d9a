"""Run the `onbudget` command in this process."""

from unittest import mock

import pytest

from onbudget.cli.main import main


def run(capsys, *arguments):
    """The exit status, and what was printed to either stream."""
    with (
        mock.patch("sys.argv", ["onbudget", *map(str, arguments)]),
        pytest.raises(SystemExit) as end,
    ):
        main()
    return end.value.code, "".join(capsys.readouterr())


def flat(text):
    """Without the terminal's line breaks and padding."""
    return " ".join(text.split())
