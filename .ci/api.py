"""Prints the API reference, from the docstrings: `python .ci/api.py > docs/api.md`."""

import griffe

SECTIONS = {
    "Steps": ("steps", "linalg"),
    "Losses": ("losses",),
    "Whole problems": ("solving",),
}
INTRODUCTION = """# API reference

Every name is imported from `dro_optax`, except those of the last section. This page is made from
the docstrings, and `help(name)` shows each one with an example."""
HEADINGS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}


def signature(member):
    parts, is_positional = [], True
    for parameter in member.parameters:
        if parameter.kind.name == "keyword_only" and is_positional:
            parts.append("*")
            is_positional = False
        stars = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        value = str(parameter.default)
        if value in member.module.attributes:  # A named constant.
            value = member.module[value].value
        default = "" if stars or parameter.default is None else f"={value}"
        parts += [f"{stars}{parameter.name}{default}"] * (parameter.name != "self")
    return f"{member.name}({', '.join(parts)})"


def paragraphs(member):
    def flat(text):
        return " ".join(text.split())

    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    for section in member.docstring.parse("google", **options):
        kind = section.kind.name
        if kind == "text":
            yield section.value
        elif kind == "returns":
            yield f"Returns: {flat(section.value[0].description)}"
        elif kind in HEADINGS:
            yield f"{HEADINGS[kind]}:"
            yield "\n".join(
                f"- `{getattr(item, 'name', None) or item.annotation}`: {flat(item.description)}"
                for item in section.value
            )


def entry(member):
    yield f"### {member.name}"
    if member.parameters:
        yield f"`{signature(member)}`"
    yield from paragraphs(member)
    for name, method in member.members.items() if member.is_class else ():
        if method.is_function and method.docstring and not name.startswith("_"):
            yield f"**`{member.name}.{signature(method)}`**"
            yield from paragraphs(method)


def reference():
    package = griffe.load("dro_optax", search_paths=["."], resolve_aliases=True)
    public = [package[name].final_target for name in sorted(package.exports, key=str.lower)]
    yield INTRODUCTION
    for title, parts in SECTIONS.items():
        yield f"## {title}"
        for member in public:
            if member.path.split(".")[1] in parts:
                yield from entry(member)
    yield "## `dro_optax.sklearn`"
    for name in ("RobustClassifier", "RobustRegressor"):
        yield from entry(package[f"sklearn.{name}"])


if __name__ == "__main__":
    print("\n\n".join(reference()))
