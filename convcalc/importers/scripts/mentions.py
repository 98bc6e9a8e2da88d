"""The global names in function bodies, which are looked up whenever the function is called."""

import ast
from collections.abc import Iterator
from functools import lru_cache

from convcalc.importers.scripts.vocabulary import RUN_BY_FRAMEWORK

Mention = tuple[str, str | None]
"""A name, and the one attribute that is read of it, if that is all."""
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_SCOPES = (*Function.__args__, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def mentions(scope: ast.AST) -> set[Mention]:
    """What a function or a comprehension reads and does not bind."""
    found: set[Mention] = set()
    bound: set[str | None] = set()
    declared: set[str] = set()
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        match node := pending.pop():
            case ast.Call(ast.Attribute(ast.Name(name), method)):
                found |= {(name, None), (name, method)}
                pending += [*node.args, *node.keywords]
                continue
            case ast.Attribute(ast.Name(name), attribute):
                found.add((name, attribute))
                continue
            case ast.Name(name, ast.Load()):
                found.add((name, None))
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.alias(name, other):
                bound.add(other or name.partition(".")[0])
            case ast.Global(names):
                declared.update(names)
        if isinstance(node, _SCOPES):
            found |= mentions(node)
        else:
            pending += ast.iter_child_nodes(node)
    return {each for each in found if each[0] in declared or each[0] not in bound}


def attributes_read(node: ast.AST) -> set[str]:
    return {
        each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Load)
    }


@lru_cache(maxsize=256)
def model_methods(definition: ast.ClassDef) -> list[ast.FunctionDef]:
    """Those that building and calling an instance lead to, unlike `fit` or `train_dataloader`."""
    methods = [each for each in definition.body if isinstance(each, ast.FunctionDef)]
    found = [each for each in methods if RUN_BY_FRAMEWORK.fullmatch(each.name)]
    for method in found:
        called = attributes_read(method)
        found += [each for each in methods if each.name in called and each not in found]
    return found


def functions_in(node: ast.AST) -> Iterator[tuple[Function, bool]]:
    """The functions that one clause defines, each with whether the model is likely to call it."""
    if isinstance(node, Function):
        yield node, True
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            is_likely = member in model_methods(node) or not isinstance(member, Function)
            yield from ((each, likely and is_likely) for each, likely in functions_in(member))
    else:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.stmt):
                yield from functions_in(child)
