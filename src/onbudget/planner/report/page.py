"""The report on a log as one HTML page that needs no other file."""

import os
from importlib.resources import files
from pathlib import Path

from onbudget.errors import ConfigError
from onbudget.planner.logs.planning import LogPlan
from onbudget.planner.report import log, plan

try:
    import jinja2

    from onbudget.planner.report.charts import draw_charts
except ImportError:
    raise ConfigError("--html needs an extra: pip install 'onbudget[report]'") from None


def write_page(result: LogPlan, path: str | os.PathLike[str]) -> None:
    source = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(result=result, log=log, plan=plan, charts=draw_charts(result))
    try:
        Path(path).write_text(page, "utf-8")
    except OSError as error:
        raise ConfigError(f"--html {path}: cannot be written: {error.strerror}.") from None
