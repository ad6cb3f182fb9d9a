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


def squeeze(text):
    return " ".join(text.split())


def console(block, servers):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        if command.endswith("&"):
            servers.append(Served(command.split()[:-1], Path.cwd(), {}).ready())
            continue
        run = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=120)
        output = run.stdout + run.stderr
        status = int(found[1]) if (found := re.search(r"# exits (\d)", command)) else 0
        if "# figures vary" in command:  # Its verdict depends on the machine's speed.
            assert run.returncode in (0, 1) and run.stdout and "Traceback" not in output, output
            continue
        assert run.returncode == status, f"{command}\n{output}"
        for line in shown.splitlines():
            assert line.strip() == "..." or squeeze(line) in squeeze(output), f"{line}\n{output}"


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
