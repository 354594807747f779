"""The HTML of reports and notebooks. Every value is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

TEMPLATES = Environment(
    loader=PackageLoader("massmap.report"), autoescape=True, undefined=StrictUndefined
)
