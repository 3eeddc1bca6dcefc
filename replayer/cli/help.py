"""How a command's help is laid out."""

import inspect
from typing import Any

from typer.core import TyperCommand


class HelpLayout(TyperCommand):
    """Typer would wrap an example, which then cannot be pasted, and show an argument with its Python type."""

    def get_short_help_str(self, limit: int = 45) -> str:
        return (self.help or "").partition("\n")[0]

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        with formatter.indentation():
            for paragraph in inspect.cleandoc(self.help or "").split("\n\n"):
                formatter.write_paragraph()
                formatter.write_text(f"\b\n{paragraph}" if paragraph.startswith("Example: ") else paragraph)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_name(each) if each.required else f"[{_name(each)}]" for each in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (each.get_help_record(ctx) for each in self.get_params(ctx) if each.param_type_name == "option")
        sections = {
            "Arguments": [(_name(each), each.help or "") for each in self._arguments()],
            "Options": list(filter(None, options)),
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[Any]:
        return [each for each in self.params if each.param_type_name == "argument"]


def _name(argument: Any) -> str:
    name = str(argument.metavar or argument.name).upper().removesuffix("...")
    return f"{name}..." if argument.nargs == -1 else name
