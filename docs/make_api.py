"""Write `api.md` from the docstrings. A test fails if it is out of date."""

import inspect
import re
from pathlib import Path

import jaxneuro as jn

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "Data": ("data", "spike_times", "features", "io.readers"),
    "Models": ("models", "likelihoods"),
    "Fitting": ("fitting", "solvers"),
    "Evaluation": ("evaluation",),
    "Files": ("io.storage",),
}


def signature(function):
    """Names and plain defaults. Types are in the source."""
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
        shown = parameter.default if plain else parameter.empty
        parts.append(str(parameter.replace(annotation=parameter.empty, default=shown)))
    return f"({', '.join(part for part in parts if part != 'self')})"


def markdown(docstring):
    """Argument and attribute sections become lists."""
    text, *sections = re.split(r"^(?:Args|Attributes):\n", inspect.cleandoc(docstring), flags=re.M)
    lists = [
        re.sub(r"^    (\S.*?): ", r"- `\1`: ", re.sub(r"\n {8}", " ", s), flags=re.M)
        for s in sections
    ]
    return "\n\n".join(part.strip("\n") for part in (text, *lists) if part.strip())


def methods(kind):
    """Those with a docstring of their own. The shared ones are listed under `jn.Model`."""
    hidden = {jn.Model, jn.Params} - {kind}
    ours = [
        base
        for base in kind.__mro__
        if base.__module__.startswith("jaxneuro") and base not in hidden
    ]
    members = {name: member for base in ours[::-1] for name, member in vars(base).items()}
    for name, member in members.items():
        function = getattr(member, "fget", None) or getattr(member, "method", member)
        if not name.startswith("_") and inspect.isfunction(function) and function.__doc__:
            call = "" if isinstance(member, property) else signature(function)
            first, _, rest = markdown(function.__doc__).partition("\n")
            yield (
                f"- **`.{name}{call}`** {first}" + re.sub(r"\n(?=.)", "\n  ", f"\n{rest}").rstrip()
            )


def entry(name, member):
    is_class = inspect.isclass(member)
    constructed = not is_class or not issubclass(member, BaseException | int)
    call = (
        signature(member.__init__ if is_class and not issubclass(member, tuple) else member)
        if constructed
        else ""
    )
    parts = [
        f"### `{name}`",
        f"`{name}{call}`" if call and "*args" not in call else "",
        markdown(member.__doc__ or ""),
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(methods(member)) if is_class else ""]))


def page():
    sections = {title: [] for title in SECTIONS}
    for name in sorted(jn.__all__, key=str.lower):
        if not inspect.ismodule(member := getattr(jn, name)):
            home = member.__module__.removeprefix("jaxneuro.")
            title = next(title for title, folders in SECTIONS.items() if home.startswith(folders))
            sections[title].append(entry(f"jn.{name}", member))
    for title, name in (("Datasets", "datasets"), ("Plots", "plot")):
        module = getattr(jn, name)
        sections[title] = [
            entry(f"jn.{name}.{each}", getattr(module, each)) for each in module.__all__
        ]
    parts = [part for title, entries in sections.items() for part in (f"## {title}", *entries)]
    return (
        "\n\n".join(["# API reference", "`python docs/make_api.py` writes this page.", *parts])
        + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
