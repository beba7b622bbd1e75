"""A MkDocs hook that writes the reference: a page for each public module, from its `__all__`."""

import importlib
import inspect
import itertools
import pkgutil
import sys

from mkdocs.structure.files import File

import optimcore
import optimcore.compat

# The top level repeats a few of these packages' names.
_OWN_PAGE_ONLY = ("contrib.", "losses.", "projections.")
# Inherited members escape the filters of mkdocs.yml.
_CLASS_HOOKS = ("rule", "state_keys", "wrap")


def public_modules():
    """Return the package, and each module directly under it or `compat` that has an `__all__`."""
    modules = [optimcore]
    for package in (optimcore, optimcore.compat):
        found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        modules += [importlib.import_module(info.name) for info in found]
    return [module for module in modules if getattr(module, "__all__", None)]


def page(module):
    """Return the Markdown for a module, with a section for each file that its names come from."""
    sections = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_described_elsewhere = module is optimcore and _family(value).startswith(_OWN_PAGE_ONLY)
        # A class of `compat.torch` only joins the mixin to one of ours, and has no source.
        is_twin = inspect.isclass(value) and value.__module__ == "optimcore.compat.torch"
        if not (inspect.ismodule(value) or is_described_elsewhere or is_twin):
            sections.setdefault(_family(value), []).append(name)
    lines = [f"# `{module.__name__}`", inspect.getdoc(module)]
    for family, names in sorted(sections.items()):
        lines.append(f"## {family}")
        lines += [f"::: {_identifier(module, name)}{_options(module, name)}" for name in names]
    return "\n\n".join(lines)


def _identifier(module, name):
    public = f"{module.__name__}.{name}"
    # Where a function shares its name with a file, mkdocstrings would describe the file.
    return f"{getattr(module, name).__module__}.{name}" if public in sys.modules else public


def _options(module, name):
    """Show a class with what it gets from private bases, which have no entry."""
    public = {*module.__all__, *optimcore.__all__}
    bases = getattr(getattr(module, name), "__mro__", ())[1:]
    private = itertools.takewhile(lambda base: base.__name__ not in public, bases)
    ours = [base for base in private if base.__module__.startswith("optimcore.")]
    members = [member for base in ours for member in vars(base) if member not in _CLASS_HOOKS]
    inherited = [member for member in members if not member.startswith("_")]
    return f"\n    options: {{inherited_members: {inherited}}}" if inherited else ""


def _family(value):
    home = getattr(value, "__module__", "")
    if not home.startswith("optimcore."):
        return "types"
    return home.removeprefix("optimcore.")


def _path(module):
    return f"reference/{module.__name__}.md"


def on_config(config):
    config.nav.append({"Reference": [{m.__name__: _path(m)} for m in public_modules()]})


def on_files(files, config):
    for module in public_modules():
        files.append(File.generated(config, _path(module), content=page(module)))
