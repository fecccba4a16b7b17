"""A report as one HTML page that needs no script, no network and no other file."""

from importlib import resources

import jinja2

from tapgate.gates.report import Report, terminal
from tapgate.gates.report.html import charts, heat
from tapgate.gates.report.text import flatten, printable
from tapgate.model.memory.units import format_size


def _template(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def render_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_template),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else "" if value is None else value,
    )
    environment.filters |= {"number": charts.number, "size": format_size}
    model = report.provenance.get("model") or {}
    return environment.get_template("page.html").render(
        report=report,
        failure=report.first_failure,
        tally=terminal.tally(report),
        model=model,
        facts={"device": report.device.description, **flatten(report.provenance)},
        heat_maps=lambda result: heat.heat_maps(result, model.get("layers")),
        legend=heat.LEGEND,
        charts=charts,
    )
