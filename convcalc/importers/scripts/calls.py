"""What a call into a library does to the survey's objects."""

import ast
import re
from typing import NamedTuple

from convcalc.importers.scripts import vocabulary as words
from convcalc.importers.scripts.objects import Objects
from convcalc.importers.scripts.things import CONSTANTS, NOTHING, Change, Things, union

# Keras numbers the layers that have no name, so what `conv2d_3` is depends on all before it.
_NUMBERING = "<numbering of layers>"


class Arguments(NamedTuple):
    node: ast.Call | None
    positional: tuple[Things, ...]
    named: tuple[tuple[str | None, Things], ...] = ()
    """None for what `*` or `**` spreads, which any parameter may get."""
    is_discarded: bool = False
    """Whether the call is a statement of its own, and so is made for what it does."""

    @property
    def everything(self) -> Things:
        return union([*self.positional, *(things for _, things in self.named)])

    def after(self, receiver: Things) -> "Arguments":
        return self._replace(positional=(receiver, *self.positional))


def call_function(objects: Objects, function: str, arguments: Arguments) -> Things:
    """`function` is a dotted name, such as `torch.nn.utils.weight_norm`."""
    owner, _, name = function.rpartition(".")
    given, (first, *rest) = arguments.everything, arguments.positional or [NOTHING]
    if words.ENVIRONMENT.match(function) or function == "builtins.exec":
        objects.environment.add(objects.clause)
    elif words.SETTING.match(function) or function.startswith(("os.environ.set", "os.environ.up")):
        objects.change(objects.library(owner))
    elif words.RANDOM.match(function):
        _draw(objects, owner, name)
    elif ".layers." in function:
        [numbering] = objects.library(_NUMBERING)
        numbering.changes.append(Change(objects.clause, objects.time, None, "always"))
    objects.change(dict(arguments.named).get("out", NOTHING))
    match function.removeprefix("builtins."):
        case "os.getenv":
            objects.read(objects.library("os.environ"))
        case "vars":
            return objects.namespace(first)
        case "getattr":
            return objects.parts(objects.namespace(first)) | union(rest[1:])
        case "setattr" | "delattr":
            objects.store(first, None, union(rest[1:]))
            return CONSTANTS
        case "next":
            if arguments.node and any(isinstance(e, ast.Name) for e in arguments.node.args[:1]):
                objects.change(first)
            return objects.parts(first) | union(rest)
    if name in ("enumerate", "zip") and None not in dict(arguments.named):
        columns = [CONSTANTS, given] if name == "enumerate" else arguments.positional
        return objects.literal(objects.row(map(objects.parts, columns)))
    if words.COLLECTS.fullmatch(name):
        items = objects.parts(union(arguments.positional)) | union(v for _, v in arguments.named)
        if name in ("enumerate", "zip"):
            items = objects.literal(items | objects.parts(items))
        return objects.literal(items)
    if words.CHANGES_ARGUMENT.match(function) or (
        function.endswith("_") and ".init." not in function
    ):
        objects.change(first, is_deep=True)
        return objects.new(given, kind="unknown", maker=function)
    if function in words.MAY_GIVE_ARGUMENT:
        return objects.new(given, kind="unknown", maker=function)
    if words.leaves_model_alone(name) or ".optim" in function:
        return objects.new(given, kind="result", maker=function)
    if name[:1].isupper():
        return objects.new(given, maker=function)
    if words.is_known(function):
        return objects.new(given, kind="result", maker=function)
    objects.change(given, condition="model", is_deep=True)
    if arguments.is_discarded:  # `OmegaConf.update(config, ...)` changes the library's own object
        package = function.partition(".")[0]
        objects.change(frozenset(e for e in first if e.outermost.maker.startswith(f"{package}.")))
    return objects.new(given, kind="unknown", maker=function)


def _draw(objects: Objects, library: str, name: str) -> None:
    """After a seed, a random choice of layers depends on every draw before it."""
    [stream] = objects.library(f"<draws of {library}>".replace(".", " "))
    if name == "seed" or stream.changes:
        stream.changes.append(Change(objects.clause, objects.time, None, "always"))
        if library == "random" or words.DRAWS_CHOICE.fullmatch(name):
            objects.read(frozenset({stream}))


def call_method(objects: Objects, receiver: Things, name: str, arguments: Arguments) -> Things:
    """A method that the user's code does not define."""
    given = arguments.everything
    if (
        name == "get_layer"
        and arguments.node
        and re.search(r"_\d+'\)$", ast.unparse(arguments.node))
    ):
        objects.read(objects.library(_NUMBERING))
    if name == "adapt" and all(each.maker.endswith("Normalization") for each in receiver):
        return CONSTANTS  # it only sets values
    if words.MOVES.fullmatch(name):
        node = arguments.node
        if node and any(words.DTYPE.search(ast.dump(each)) for each in node.args + node.keywords):
            objects.change(receiver, is_deep=True)
        return receiver
    if words.CHANGES_CONTAINER.fullmatch(name):
        items = objects.parts(given) if name in ("extend", "update") else given
        objects.store(receiver, None, items)
        return objects.parts(receiver)
    if "keep_vars" in dict(arguments.named):  # the state dict then holds the parameters themselves
        return objects.literal(objects.parts(receiver))
    if words.LEARNS.fullmatch(name):
        objects.change(receiver, condition="no model")
    if words.leaves_model_alone(name) or name == "apply":
        return receiver if name == "apply" else objects.new(receiver | given, kind="result")
    if name == "items":
        return objects.literal(objects.literal(objects.parts(receiver)))
    if words.GIVES_PART.fullmatch(name):
        found = objects.parts(receiver)
        is_one = name.startswith("get")
        return found | given if is_one else objects.literal(found)
    if words.CHANGES_IN_PLACE.fullmatch(name):
        objects.change(receiver, is_deep=True)
    elif name.endswith("_") and not name.endswith("__"):
        # On a model's own tensor, such a method changes only values.
        objects.change(frozenset(each for each in receiver if not each.whole))
        return receiver
    elif arguments.is_discarded:
        objects.change(receiver, is_deep=name != "__init__")
        objects.change(NOTHING if name == "__init__" else given, condition="model", is_deep=True)
    else:
        return objects.new(receiver | given, kind="unknown")
    for thing in receiver - CONSTANTS:
        thing.held |= given
    # What `parser.add_argument_group()` gives is a part of the parser.
    return objects.parts(receiver) if name.startswith("add_") else receiver
