"""Make `import helper` give each user their own copy of a local module.

A copy calls itself by its plain name, so that its pickles are the same as a script's. What
`sys.modules` has under that name is a proxy, which gives a library the copy of whoever called it.
"""

import builtins
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType, ModuleType
from typing import Any

from agent.tools.user_modules import (
    PREFIX,
    UserModules,
    in_use,
    kept,
    of_this_run,
    parse,
    programs_path,
)


def _has(owner: UserModules, name: str) -> bool:
    """A module that the program has imported for itself stays shared."""
    if (top := name.partition(".")[0]) in owner.loaded:
        return True
    is_shared = top in sys.modules and type(sys.modules[top]) is not _Proxy
    return bool(owner.key and not (is_shared or top in sys.stdlib_module_names) and owner.find(top))


def _import_module(owner: UserModules, name: str, package: str | None = None) -> ModuleType:
    name = importlib.util.resolve_name(name, package)
    return importlib.import_module(f"{owner.package}.{name}" if _has(owner, name) else name)


def _builtins_for(owner: UserModules) -> dict[str, Any]:
    def import_own(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        # C code, such as pickle's, passes an empty list, and then looks for the plain name.
        if fromlist == [] or not (level or _has(owner, name)):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return own_importlib if module is importlib and fromlist != [] else module
        module = _import_module(owner, "." * level + name, (globals or {}).get("__package__"))
        if not fromlist:
            return _import_module(owner, name.partition(".")[0])
        if hasattr(module, "__path__") and module.__spec__:
            for part in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
                submodule = f"{module.__spec__.name}.{part}"
                if not hasattr(module, part) and importlib.util.find_spec(submodule):
                    importlib.import_module(submodule)
        return module

    own_importlib = ModuleType("importlib")
    vars(own_importlib).update(
        import_module=partial(_import_module, owner), __getattr__=partial(getattr, importlib)
    )
    return vars(builtins) | {"__import__": import_own, "__owner__": owner}


def _of_the_caller() -> Sequence[UserModules]:
    """Go by the nearest code of a user's on the stack, or else by the run."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if owner := frame.f_builtins.get("__owner__"):
            return (owner, *(one for one in of_this_run.get() if one.key == owner.key))
    return of_this_run.get()


def _owner_of(name: str) -> UserModules:
    candidates = _of_the_caller() or in_use() or [*reversed(kept.copy().values())]
    if len({one.key for one in candidates}) > 1:
        raise ImportError(
            f"Each user has their own {name}, and this code runs for none of them. "
            "Use it in a function of the tools file, or import it before the first run."
        )
    if owner := next((one for one in candidates if _has(one, name)), None):
        return owner
    raise ModuleNotFoundError(f"No module named {name!r}", name=name)


class _Proxy(ModuleType):
    def __getattribute__(self, attribute: str) -> Any:
        name = super().__getattribute__("__name__")
        if not attribute.startswith("__"):
            return getattr(_import_module(_owner_of(name), name), attribute)
        with suppress(ImportError, KeyError):  # a walk over sys.modules must not fail, or import
            owner = _owner_of(name)
            if attribute in ("__spec__", "__path__"):  # which an import asks for
                _import_module(owner, name)
            return getattr(sys.modules[f"{owner.package}.{name}"], attribute)
        return super().__getattribute__(attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        if type(value) is not _Proxy:
            setattr(_import_module(_owner_of(self.__name__), self.__name__), attribute, value)


class _ProxyLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = _Proxy(self.name)
        _import_module(_owner_of(self.name), self.name)


class _CopyLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        """A tools file is always read from its source, and has no __pycache__, as a script."""
        if parse(self.name)[2]:
            return super().get_code(self.name)
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        owner, _, plain = parse(self.name)
        if owner.key:
            vars(module)["__builtins__"] = _builtins_for(owner)
        if plain:
            module.__name__ = plain
        else:
            module.__package__ = ""  # a script has none
        super().exec_module(module)
        if plain and type(sys.modules.get(plain)) is not _Proxy:  # it has replaced itself
            sys.modules[self.name] = sys.modules.get(plain, module)
            sys.modules[plain] = _Proxy(plain)


class _Finder:
    @staticmethod
    def find_spec(name: str, places: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name.startswith(PREFIX):
            return _spec_of_a_copy(name, places) if "/" in name else None
        if not any(one.key for one in kept.copy().values()):
            return None
        callers = _of_the_caller()
        if not (owner := next((one for one in callers or in_use() if _has(one, name)), None)):
            return None
        if not callers and PathFinder.find_spec(name, programs_path):
            return None  # the program imports it for itself
        if spec := PathFinder.find_spec(name, places or owner.search_path()):
            spec.loader = _ProxyLoader(name, spec.origin or "")
        return spec


def _spec_of_a_copy(name: str, places: Sequence[str] | None) -> ModuleSpec | None:
    owner, path, plain = parse(name)
    if not path.endswith("/"):  # a tools file
        return importlib.util.spec_from_file_location(
            name, path, loader=_CopyLoader(name, path), submodule_search_locations=None
        )
    if not plain:
        return ModuleSpec(name, None, is_package=True)
    if "." not in plain:
        owner.check(plain)
        owner.loaded.add(plain)
        places = owner.search_path()
    if spec := PathFinder.find_spec(name, places):
        sys.modules.setdefault(plain, _Proxy(plain))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _CopyLoader(name, spec.loader.path)
    return spec


def _look_up(package: str, module: str, qualified_name: str) -> object:
    importlib.import_module(package)  # which installs the finder in a spawned process
    return reduce(getattr, qualified_name.split("."), _import_module(parse(package)[0], module))


def _reduce_for_a_pool(_: object, value: object) -> object:
    """Name the owner of a class or a function, since a pool pickles in threads that have none."""
    if isinstance(value, type | FunctionType):
        for package in kept.copy():
            where = (package, value.__module__, value.__qualname__)
            with suppress(AttributeError):
                if f"{package}.{value.__module__}" in sys.modules and _look_up(*where) is value:
                    return _look_up, where
    return NotImplemented


def install() -> None:
    sys.meta_path.insert(0, _Finder)
    ForkingPickler.reducer_override = _reduce_for_a_pool  # type: ignore[method-assign,assignment]
