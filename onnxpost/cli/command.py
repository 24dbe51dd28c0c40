"""A command whose help lists its flags by purpose, and whose `--images` takes several paths."""

from typing import Any

from typer.core import TyperCommand

from onnxpost.spec.options import Options

# The first four are what most users come for.
_GROUPS = {
    "Attach": ["output", "nms", *Options.with_role("threshold"), "preprocess", "names", "options"],
    "Match your own code": ["expect", "images", "labels"],
    "Run on your device": ["frame", "pixels", "top_k", *Options.with_role("device")],
    "Go faster": ["size", *Options.with_role("speed")],
    "Classes and sizes": Options.with_role("classes"),
    "More about frames": Options.with_role("frames"),
    "What the detector gives and takes": ["head", "outputs", *Options.with_role("scaling", "fit")],
    "More about suppression": Options.with_role("nms"),
    "The written model": Options.with_role("ports"),
    "Reporting": ["verify", "as_json", "help"],
}
_GROUP_OF = {name: title for title, names in reversed(_GROUPS.items()) for name in names}
_ORDER = [name for names in _GROUPS.values() for name in names]


class GroupedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeat `--images` before each of its paths, so that a shell's `*.jpg` works."""
        if not any(each.name == "images" and each.multiple for each in self.params):
            return super().parse_args(ctx, args)
        words: list[str] = []
        for word in args:
            is_path = not (word.startswith("-") or word.lower().endswith(".onnx"))
            words += ["--images", word] if is_path and words[-2:-1] == ["--images"] else [word]
        return super().parse_args(ctx, words)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Required": []}
        sections |= {title: [] for title in ("Options of this command", *_GROUPS)}
        order = {name: _ORDER.index(name) for name in _ORDER}
        for each in sorted(self.get_params(ctx), key=lambda each: order.get(each.name or "", -1)):
            title = _GROUP_OF.get(each.name or "", "Options of this command")
            if each.required or each.param_type_name == "argument":
                title = "Required" if each.param_type_name == "option" else "Arguments"
            if record := each.get_help_record(ctx):
                sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
