"""What `forward` is called with: the ways to read `--input`, or a user's own examples."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

import torch
from torch import nn

from convcalc.core.layers.values import sizes
from convcalc.core.spec.inputs import OneSample
from convcalc.diagnostics import Source, SpecError, UsageError
from convcalc.importers.builder import Builder
from convcalc.importers.pytorch.calls import tensors_in, with_tensors
from convcalc.importers.pytorch.graph import Modules
from convcalc.wording import listed


def new_builder(source: Source) -> Builder:
    return Builder(source, source.name.rpartition(":")[2], "pytorch", channels_first=True)


class Sample(NamedTuple):
    """A placeholder for one input among the arguments of `forward`."""

    name: str
    axes: tuple[int, ...]
    example: torch.Tensor | None = None


class InputGuess(NamedTuple):
    """One way to understand the user's input, as the arguments of `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    samples: list[Sample]
    batch: int | None = None
    """The size of the batch, if that was given."""
    at: int | None = 0
    """The axis of the batch. With None, the examples are passed as they are."""


def forward_parameters(forward: Any) -> dict[str, bool]:
    """Return the names of the parameters, and whether each is required."""
    with suppress(ValueError, TypeError):
        return {
            each.name: each.default is each.empty
            for each in inspect.signature(forward).parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
    return {}


def open_shapes(model: nn.Module) -> list[tuple[int | None, ...]]:
    """Return what the first layer takes, and the narrowest convolution, which may run first."""
    shapes: list[tuple[int | None, ...]] = []
    for each in model.modules():
        if isinstance(each, nn.LazyLinear) or getattr(each, "in_channels", None) == 0:
            return []  # its parameters would depend on the guess
        if isinstance(each, nn.modules.conv._ConvNd):
            takes_noise = each.transposed and {*each.stride} == {1} and not any(each.padding)
            shapes.append((each.in_channels, *[1 if takes_noise else None] * len(each.stride)))
        elif isinstance(each, nn.Linear):
            shapes.append((each.in_features,))
        elif isinstance(each, nn.RNNBase | nn.Embedding):
            shapes.append((None, each.input_size) if isinstance(each, nn.RNNBase) else (None,))
    narrowest = sorted((each for each in shapes if each[0] and each[1:]), key=lambda e: e[0] or 0)
    return [*dict.fromkeys(shapes[:1] + narrowest[:1])]


def input_guesses(
    modules: Modules, input: Any, arguments: Mapping[str, Any], source: Source
) -> tuple[list[InputGuess], SpecError | None]:
    """Return the ways to understand `input`, likeliest first, and why the usual one fails."""
    model = modules[0][1]
    known = forward_parameters(model.forward)
    if hasattr(input, "__array__") and not isinstance(input, torch.Tensor):
        input = torch.as_tensor(input)
    input = dict(input) if isinstance(input, Mapping) else input
    parameters = {name: known[name] for name in known if name not in arguments}
    keywords = _other_keywords(model.forward, input, parameters)
    given = _by_name(input, parameters | dict.fromkeys(keywords, False))
    # Recurrent layers and attention take the batch second, unless they are told otherwise.
    axes = (1, 0) if any(vars(each).get("batch_first") is False for _, each in modules) else (0,)
    convolutions = (each for _, each in modules if isinstance(each, nn.modules.conv._ConvNd))
    first = next(convolutions, None)
    dims = None if first is None else len(first.kernel_size)
    if tensors_in(input):
        found, problem = list(_from_examples(given, axes, dims, isinstance(input, list))), None
        lists = [each for each in given.values() if isinstance(each, list)]
        first_axes = {each.shape[:1] for each in tensors_in(lists)}
        if first is not None and first_axes == {(first.in_channels,)}:
            # In a list of images, the first axis holds the channels and not the batch.
            found.sort(key=lambda each: each.at is not None)
    else:
        found, problem = _from_shapes(given, dims, source)
        found = [each._replace(at=at) for each in found for at in axes if not (at and each.batch)]
    return [_for_forward(each, list(known), keywords, arguments) for each in found], problem


def _other_keywords(forward: Any, input: Any, parameters: dict[str, bool]) -> set[str]:
    """Return the keys of a dict of examples that go to `**kwargs`, as in a wrapper."""
    if not (isinstance(input, dict) and tensors_in(input)):
        return set()
    if any(is_required and name not in input for name, is_required in parameters.items()):
        return set()  # the dict is itself an argument
    with suppress(TypeError):
        if inspect.getfullargspec(forward).varkw:
            return input.keys() - parameters.keys()
    return set()


def _by_name(input: Any, parameters: dict[str, bool]) -> dict[str, Any]:
    """Return what `input` gives for each parameter of `forward`."""
    names, required = list(parameters), [name for name in parameters if parameters[name]]
    if isinstance(input, dict) and input.keys() <= parameters.keys():
        given = input
    elif _is_several(input, len(required)):
        more = (f"input_{number}" for number in range(len(names) + 1, len(input) + 1))
        given = dict(zip([*names, *more], input, strict=False))
    else:
        given = {next(iter(names), "input"): input}
    if set(required) - given.keys():
        example = ", ".join(["3x32x32"] * len(required))
        raise UsageError(
            f"the model's `forward` takes {listed(required)}: give a shape for each, "
            f'as in --input "[{example}]", or a plain value, as in --arg {required[-1]}=None'
        )
    return given


def _is_several(input: Any, required: int) -> bool:
    """Return whether `input` has an item for each argument, and is not itself one shape."""
    if not (isinstance(input, list | tuple) and input):
        return False
    is_nested = any(
        isinstance(each, list | tuple) or re.search(r"\d[x×]", str(each))
        for each in input
        if not isinstance(each, torch.Tensor)
    )
    return is_nested or bool(tensors_in(input)) or len(input) == required > 1


def _for_forward(
    guess: InputGuess, known: list[str], keywords: set[str], arguments: Mapping[str, Any]
) -> InputGuess:
    """Pass as many arguments as possible by position, since hooks see only those."""
    values = guess.kwargs
    in_order = takewhile(
        lambda pair: pair[0] not in {*known, *keywords} or pair[0] == pair[1],
        zip_longest(values, known),
    )
    first = [name for name, _ in in_order if name]
    rest = {name: value for name, value in values.items() if name not in first}
    return guess._replace(args=tuple(values[name] for name in first), kwargs={**rest, **arguments})


def _from_shapes(
    given: dict[str, Any], dims: int | None, source: Source
) -> tuple[list[InputGuess], SpecError | None]:
    """Read shapes as the first convolution would take them, as typed, and with a batch."""

    def guess(shapes: list[tuple[int, ...]], batch: int | None = None) -> InputGuess:
        samples = [*map(Sample, given if len(given) > 1 else ["input"], shapes)]
        return InputGuess((), dict(zip(given, samples, strict=True)), samples, batch)

    typed = [_as_typed(each, source) for each in given.values()]
    found, problem = [guess(typed)], None
    if all(isinstance(each, Mapping | OneSample) for each in given.values()):  # no doubt is left
        return found, None
    if len(typed) == 1 and len(typed[0]) != (dims or 0) + 2:
        try:
            usual = new_builder(source).given_axes(next(iter(given.values())), dims)
            if usual != typed[0]:
                found.insert(0, guess([usual]))
        except SpecError as error:
            problem = error if dims else None
    if (1,) in typed:  # one number for each sample, such as a label or a time step
        found.append(guess([() if axes == (1,) else axes for axes in typed]))
    first, *rest = max(typed, key=len)
    is_colour_image = first == 3 and len(rest) == 2 and not dims
    if len(rest) > (dims or 0) and not is_colour_image and {each[0] for each in typed} == {first}:
        # For an image in a batch of one, both readings have the same figures.
        is_usual = first == 1 and dims == len(rest) - 1
        found.insert(0 if is_usual else len(found), guess([axes[1:] for axes in typed], first))
    return found, problem


def _as_typed(shape: Any, source: Source) -> tuple[int, ...]:
    """Return the numbers as they stand, with no channel axis added."""
    with suppress(ValueError):
        return sizes(shape)
    for dims in (1, 2):
        with suppress(SpecError):
            return new_builder(source).given_axes(shape, dims)
    return new_builder(source).given_axes(shape, 3)


def _from_examples(
    given: dict[str, Any], axes: tuple[int, ...], dims: int | None, is_list: bool
) -> Iterator[InputGuess]:
    """Read examples as a batch, as one sample, and as the list that a detector takes."""
    tensors = [each for each in tensors_in(given) if each.dim()]
    if not tensors:
        raise UsageError("an example input needs at least one axis")

    def guess(given: dict[str, Any], batch_axis: int | None, at: int | None) -> InputGuess:
        samples: list[Sample] = []
        batch = None if batch_axis is None else tensors[0].shape[batch_axis]

        def sample(name: str, tensor: torch.Tensor) -> Any:
            shape = list(tensor.shape)
            if not shape or (batch_axis is not None and shape[batch_axis:][:1] != [batch]):
                return tensor.detach().clone()  # the same for every sample, as a mask may be
            if batch_axis is not None:
                del shape[batch_axis]
            samples.append(Sample(name if tensors[1:] else "input", tuple(shape), tensor))
            return samples[-1]

        values = {name: with_tensors(value, partial(sample, name)) for name, value in given.items()}
        return InputGuess((), values, samples, batch, at)

    yield from (guess(given, at, at) for at in axes if at < tensors[0].dim())
    is_one_sample = tensors[0].dim() == (dims or 0) + 1
    if is_one_sample:
        yield guess(given, None, 0)
    in_one = {next(iter(given)): list(given.values())} if is_list else given
    if any(isinstance(each, list) for each in in_one.values()):
        yield guess(in_one, None, None) if is_one_sample else guess(in_one, 0, 0)
