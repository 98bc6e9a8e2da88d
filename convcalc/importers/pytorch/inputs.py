"""What `forward` is called with: the ways to read `--input`, or a user's own examples."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from convcalc.diagnostics import Source, SpecError, UsageError
from convcalc.importers.builder import Builder
from convcalc.importers.pytorch.values import tensors_in, with_tensors
from convcalc.layers.values import sizes
from convcalc.wording import listed


def new_builder(source: Source) -> Builder:
    return Builder(source, source.name.rpartition(":")[2], "pytorch", channels_first=True)


class Sample(NamedTuple):
    """Stands for one input among the arguments of `forward`."""

    name: str
    axes: tuple[int, ...]
    example: torch.Tensor | None = None


class Reading(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    samples: list[Sample]
    batch: int | None = None
    """The size of the batch, if that was given."""
    is_whole: bool = False
    """Whether the examples are passed as they are, with no axis for a batch."""


def forward_parameters(forward: Any) -> dict[str, bool]:
    """Whether each is required."""
    with suppress(ValueError, TypeError):
        return {
            each.name: each.default is each.empty
            for each in inspect.signature(forward).parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
    return {}


def readings(
    model: nn.Module, input: Any, arguments: Mapping[str, Any], source: Source
) -> tuple[list[Reading], SpecError | None]:
    """The likeliest first; and why the usual reading is missing, if it is."""
    known = forward_parameters(model.forward)
    open_names = [name for name in known if name not in arguments]
    required = [name for name in open_names if known[name]]
    if hasattr(input, "__array__") and not isinstance(input, torch.Tensor):
        input = torch.as_tensor(input)
    input = dict(input) if isinstance(input, Mapping) else input
    is_by_name = isinstance(input, Mapping) and input.keys() <= known.keys()
    has_examples = bool(tensors_in(input))
    if is_by_name:
        given = dict(input)
    elif _is_several(input, required, open_names, has_examples):
        names = [*open_names, *(f"input_{n}" for n in range(len(open_names) + 1, len(input) + 1))]
        given = dict(zip(names, input, strict=False))
    else:
        given = {next(iter(open_names), "input"): input}
    if set(required) - given.keys():
        example = ", ".join(["3x32x32"] * len(required))
        raise UsageError(
            f"the model's `forward` takes {listed(required)}: give a shape for each, "
            f'as in --input "[{example}]", or a plain value, as in --arg {required[-1]}=1'
        )

    def reading(values: dict[str, Any], samples: list[Sample], **more: Any) -> Reading:
        names = [*known, *values]
        count = next(
            (at for at, name in enumerate(values) if name != names[at] and name in known),
            len(values),
        )
        keywords = dict(list(values.items())[count:])
        return Reading(tuple(values.values())[:count], {**keywords, **arguments}, samples, **more)

    def of_shapes(shapes: list[tuple[int, ...]], batch: int | None = None) -> Reading:
        names = list(given) if len(given) > 1 else ["input"]
        samples = [*map(Sample, names, shapes)]
        return reading(dict(zip(given, samples, strict=True)), samples, batch=batch)

    if has_examples:
        return [reading(*made, **more) for made, more in _of_examples(given)], None
    dims = next((len(each.kernel_size) for each in model.modules() if _is_convolution(each)), None)
    typed = [_as_typed(each, source) for each in given.values()]
    found, problem = [of_shapes(typed)], None
    if len(typed) == 1 and len(typed[0]) != (dims or 0) + 2:
        try:
            found.insert(0, of_shapes([new_builder(source).given_axes(*given.values(), dims)]))
        except SpecError as error:
            problem = error if dims else None
    if (1,) in typed:  # one number for each sample, such as a label or a time step
        found.append(of_shapes([() if axes == (1,) else axes for axes in typed]))
    first, *rest = max(typed, key=len)
    is_image = len(rest) == 2 and first == 3
    if (
        len(rest) > (dims or 0)
        and not (is_image and not dims)
        and {each[0] for each in typed} == {first}
    ):
        # For an image with a batch of one, both readings have the same figures.
        is_usual = first == 1 and dims == len(rest) - 1
        found.insert(0 if is_usual else len(found), of_shapes([axes[1:] for axes in typed], first))
    return [each for at, each in enumerate(found) if each not in found[:at]], problem


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


def _is_several(input: Any, required: list[str], names: list[str], has_examples: bool) -> bool:
    """Whether `input` has an item for each argument, and is not itself the one argument."""
    if not isinstance(input, list | tuple):
        return False
    if has_examples:
        return isinstance(input, tuple) or (len(names) != 1 and len(input) > 1)
    is_nested = any(
        isinstance(each, list | tuple) or not str(each).lstrip("-").isdecimal() for each in input
    )
    has_free_batch = str(input[0]) in ("None", "-1", "N", "?", "B") if input else True
    return (len(required) > 1 and len(input) == len(required)) or (is_nested and not has_free_batch)


def _as_typed(shape: Any, source: Source) -> tuple[int, ...]:
    """The numbers as they stand, with no channel axis added."""
    with suppress(ValueError):
        return sizes(shape)
    for dims in (1, 2):
        with suppress(SpecError):
            return new_builder(source).given_axes(shape, dims)
    return new_builder(source).given_axes(shape, 3)


def _of_examples(
    given: dict[str, Any],
) -> list[tuple[tuple[dict[str, Any], list[Sample]], dict[str, Any]]]:
    """As a batch, as one sample, and as they are."""
    tensors = [each for each in tensors_in(given) if each.dim()]
    if not tensors:
        raise UsageError("an example input needs at least one axis")
    batch = len(tensors[0])

    def with_samples(skipped: int) -> tuple[dict[str, Any], list[Sample]]:
        samples: list[Sample] = []

        def sample(name: str, tensor: torch.Tensor) -> Any:
            if not tensor.dim() or (skipped and len(tensor) != batch):
                return tensor.detach().clone()  # the same for every sample, as a mask may be
            samples.append(Sample(name if tensors[1:] else "input", tensor.shape[skipped:], tensor))
            return samples[-1]

        values = {name: with_tensors(value, partial(sample, name)) for name, value in given.items()}
        return values, samples

    batched, single = (with_samples(1), {"batch": batch}), (with_samples(0), {})
    whole = with_samples(0), {"batch": 1, "is_whole": True}
    is_list = any(isinstance(value, list) for value in given.values())
    return [whole, batched] if is_list and tensors[0].dim() == 3 else [batched, single, whole]
