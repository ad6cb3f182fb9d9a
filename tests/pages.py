"""Run the examples of one page, in the current folder. CONTRIBUTING.md has the conventions."""

import ast
import asyncio
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.conftest import Served
from tests.peer import free_port

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.M | re.S)
RUN_ELSEWHERE = {"text", "sh"}  # Output and diagrams; and installs, which CI itself does.
RUNS_IF_FIGURES_VARY = 3


def squeeze(text):
    return " ".join(text.split())


def without_figures(text):
    """The words of `text` that do not depend on the machine's speed."""
    return squeeze(re.sub(r"[\d.,]+(%| m?s\b)?|\b(to|or more|met|unproven)\b", " ", text))


def console(block, servers):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        if command.endswith("&"):
            servers.append(Served(command.split()[:-1], Path.cwd(), {}).ready())
            continue
        # A busy machine can spoil one measurement, but a real fault spoils every run.
        varies = "# figures vary" in command
        for _ in range(RUNS_IF_FIGURES_VARY if varies else 1):
            if not (problem := run_command(command, shown, without_figures if varies else squeeze)):
                break
        assert not problem, f"{command}\n{problem}"


def run_command(command, shown, normalize):
    """Returns what is wrong with the command's exit status or output, if anything is."""
    run = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=120)
    output = run.stdout + run.stderr
    status = int(found[1]) if (found := re.search(r"# exits (\d)", command)) else 0
    if run.returncode != status:
        return f"It exited {run.returncode}:\n{output}"
    for line in shown.splitlines():
        if line.strip() != "..." and normalize(line) not in normalize(output):
            return f"It did not print {line!r}:\n{output}"
    return None


async def run_page(page):
    text, namespace, servers = page.read_text(), {"__name__": "example"}, []
    for port in set(re.findall(r"--port (\d+)", text)):
        text = text.replace(port, str(free_port()))
    try:
        for language, title, block in BLOCK.findall(text):
            if title:
                Path(title).write_text(block)
            elif language == "python":
                code = compile(block, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.iscoroutine(pending := eval(code, namespace)):
                    await pending
            elif language == "console":
                console(block, servers)
            else:
                assert language in RUN_ELSEWHERE, f"nothing runs this block:\n{block}"
    finally:
        for server in servers:
            server.kill()


if __name__ == "__main__":
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    asyncio.run(run_page(Path(sys.argv[1])))
