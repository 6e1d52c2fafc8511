"""The templates in this package's `templates` folder."""

from typing import Any

import jinja2

_JINJA = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(name: str, **variables: Any) -> str:
    return _JINJA.get_template(f"{name}.md.j2").render(variables).strip()
