"""Advice as one HTML page that needs nothing else."""

import os
from importlib.resources import files

from onbudget.errors import ConfigError
from onbudget.planner.logs.planning import Advice
from onbudget.planner.report import plan as explanation
from onbudget.planner.report import wording

try:
    import jinja2

    from onbudget.planner.report.charts import picture
except ImportError:
    raise ConfigError("--html needs an extra: pip install 'onbudget[report]'") from None


def write_page(advice: Advice, path: str | os.PathLike[str]) -> None:
    template = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        advice=advice, wording=wording, explanation=explanation, picture=picture(advice)
    )
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise ConfigError(f"--html {path}: cannot be written: {error.strerror}.") from None
