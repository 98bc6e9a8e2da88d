"""Which stored tensors are parameters, and which row counts each of them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np

from convcalc.core.layers import Shape
from convcalc.importers.builder import Builder, custom_keys
from convcalc.importers.onnx.constants import Constant, digest
from convcalc.importers.onnx.file import Array, has_values
from convcalc.importers.onnx.graph import COPIES, KERNEL_OPS, WEIGHT_LAYERS, OnnxGraph, OnnxNode

Role = Literal["weight", "bias"]

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = re.compile(r"target=torch\.ops\.\w+\.(\w+)[\w.]*\]\(args = \((.*)\), kwargs")
# These take the samples, a weight and a bias as their first three tensors.
_TAKES_WEIGHT_AND_BIAS = re.compile(r"conv|linear$|.*(?:batch|group|layer|instance)_norm|prelu")
_WEIGHT_NAME = re.compile(r"(weight|bias)\w*$")
_MADE_UP_NAME = re.compile(r"onnx::|/|\d+$")
# TensorFlow opens these scopes inside one Keras layer.
_INNER_STEP = re.compile(
    r"[A-Z]|(batchnorm|moments|convolution|depthwise|separable_conv2d|conv\dd_transpose|resize)$"
)
# PyTorch's newer exporter gives such names to a parameter that it has only rearranged.
_REARRANGED = re.compile(
    r"(val|view|reshape|(un)?squeeze|permute|transpose|t|expand|flatten|clone|_?to|repeat)(_|$)"
)


def takes_weights(node: OnnxNode) -> bool:
    """Return whether the node's inputs after the first are weights."""
    is_norm = node.op.endswith("Normalization") and len(node.inputs) > 1
    return is_norm or node.op in (*WEIGHT_LAYERS, "PRelu")


class OnnxWeight(NamedTuple):
    """The parameter of the source model that a stored tensor stands for."""

    key: str
    is_unique: bool
    """This is true if two uses of `key` are one parameter, and not two that were equal."""
    size: int = 0
    dtype: str = ""
    parts: frozenset[tuple[str, int]] = frozenset()
    formula: str = ""
    """This says how it is computed from `parts`, and is empty if the file stores it as it is."""
    products: frozenset[tuple[str, int]] = frozenset()
    checksum: str = ""
    """This is a checksum of its stored tensors, if those may be buffers."""

    def sized_as(self, constant: Constant) -> "OnnxWeight":
        return self._replace(size=constant.array.size, dtype=constant.dtype, parts=constant.parts)


class SourceModel:
    """Knows what the exporter recorded about the model's modules and parameters."""

    def __init__(self, graph: OnnxGraph, *, is_from_keras: bool) -> None:
        self.graph, self.is_from_keras = graph, is_from_keras
        self.unread: set[str] = set()
        """These are the fixed tensors that rows depend on but that could not be read."""
        # A quantizer renames the tensors that the signature lists.
        signature = "" if graph.producer == "onnx.quantize" else graph.metadata.get(_SIGNATURE, "")
        self.lists_parameters = bool(signature)
        self._parameters = dict(re.findall(r"(?m)^(\w+): PARAMETER target='(.*)'", signature))
        self._targets = set(self._parameters.values())
        has_paths = any(node.name.startswith("/") for node in graph.nodes)
        self.is_torchscript = graph.is_from_pytorch and has_paths
        self._scopes = {node: self._scope(node) for node in graph.nodes}
        roots = {scope.partition(".")[0] for scope in self._scopes.values() if scope}
        if len(roots) == 1 and not graph.is_from_pytorch and "." in "".join(self._scopes.values()):
            # Keras puts everything under the model's name.
            self._scopes = {node: scope.partition(".")[2] for node, scope in self._scopes.items()}
        self._node_names = {node.name for node in graph.nodes}
        scopes = set(self._scopes.values())
        self._parents = {each[: dot.start()] for each in scopes for dot in re.finditer(r"\.", each)}

    def stored(self, name: str, array: Array) -> Constant:
        learned: bool | None = None
        root, formula, dtype = name, "", self.graph.dtype(name)
        if dtype in ("bool", "int64", ""):
            learned = False
        elif self.lists_parameters:
            notes = self.graph.tensor_metadata.get(name, {})
            sources = re.findall("'(.*?)'", notes.get("pkg.onnxscript.optimizer.folded_from", ""))
            parameters = self._targets.intersection([name, *sources])
            learned = bool(parameters)
            for source in parameters:
                if source in self.graph.tensors and self.graph.tensors[source].size == array.size:
                    root = source
            if learned and name not in parameters and not _REARRANGED.match(name):
                formula = name.rstrip("_0123456789")
                root = min(parameters) if len(parameters) == 1 else root
        elif self.is_torchscript and name.startswith("/"):
            # An optimizer worked it out in advance, as it does for a normalised weight.
            learned = "/Constant" not in name and self._is_read_as_weight(name)
        elif self.is_torchscript and array.size == 1:
            learned = bool(array.ndim or not _MADE_UP_NAME.match(name))
        elif self.is_torchscript and self._is_mask(name, array):
            learned = False
        is_weight = learned or (learned is None and array.size > 1)
        if not is_weight:
            return replace(self._fixed(name, array), learned=learned, dtype=dtype)
        parts = frozenset([(root, array.size)])
        return Constant(array, name, root, learned, (), parts, formula, dtype)

    def _is_mask(self, name: str, array: Array) -> bool:
        """Return whether it is no layer's own tensor, and holds only the two values of a mask."""
        is_named = name.endswith(("weight", "bias")) and array.ndim <= 2  # a GPT's mask is `bias`
        has_product = any(node.op in KERNEL_OPS for node in self.graph.readers[name])
        if is_named or has_product or self._is_read_as_weight(name):
            return False
        array = self.graph.with_values(name, array)
        # A mask that is added to scores has -100 or less where it hides one.
        return has_values(array) and {*np.unique(np.maximum(array, -100.0))} in ({0, 1}, {0, -100})

    def _is_read_as_weight(self, name: str) -> bool:
        readers = self.graph.readers[name]
        if any(takes_weights(each) and each.inputs[0] != name for each in readers):
            return True
        copies = (each for each in readers if each.op in COPIES and each.inputs[0] == name)
        return any(self._is_read_as_weight(each.outputs[0]) for each in copies)

    def _fixed(self, name: str, array: Array) -> Constant:
        """Return a tensor of fixed numbers with its values, as they are part of the network."""
        array = self.graph.with_values(name, array)
        return Constant(array, name, name, unread="" if has_values(array) else name)

    def filled(self, constant: Constant) -> Constant:
        """Return a ConstantOfShape's output, which some files use as a weight to stay small."""
        is_weight = constant.uniform not in (0, 1) or self._is_read_as_weight(constant.name)
        if self.graph.is_from_pytorch or constant.shape_sources or not is_weight:
            return constant
        return self.stored(constant.name, constant.array)

    def literal(self, name: str, array: Array) -> Constant:
        """Return the value of a Constant node. PyTorch never puts a parameter in one."""
        return self._fixed(name, array) if self.graph.is_from_pytorch else self.stored(name, array)

    def _call(self, node: OnnxNode) -> tuple[str, list[str]]:
        """Return the PyTorch function that the node came from, and its tensor arguments."""
        found = _CALL.search(node.metadata.get("pkg.torch.onnx.fx_node", "")[:2000])
        return (found[1], re.findall(r"(?<=%)\w+|None", found[2])) if found else ("", [])

    def has_folded_batchnorm(self, node: OnnxNode) -> bool:
        """Return whether a batch norm is, or may be, folded into this node's weights."""
        if node.op not in WEIGHT_LAYERS:
            return False
        if self.lists_parameters:
            return "batch_norm" in self.function(node)
        if self.is_torchscript:
            stored = (name for name in node.inputs[1:2] if not name.startswith("/"))
            return node.op == "Conv" and any(map(_MADE_UP_NAME.match, stored))
        return True

    def may_lack_batchnorms(self) -> bool:
        folded = [node for node in self.graph.nodes if self.has_folded_batchnorm(node)]
        if self.lists_parameters or self.is_torchscript or not self.graph.producer:
            return bool(folded and self.graph.producer)
        # Folding leaves a convolution with a bias, and not under its module's name for it.
        return all(node.op != "BatchNormalization" for node in self.graph.nodes) and any(
            "Conv" in node.op and any(node.inputs[2:]) and ".weight" not in node.inputs[1]
            for node in folded
        )

    def function(self, node: OnnxNode) -> str:
        return self._call(node)[0]

    def lacks(self, node: OnnxNode, role: Role) -> bool:
        """Return whether the model had no such tensor, so the exporter made up ones or zeros."""
        return self._argument(node, role) == "None"

    def _argument(self, node: OnnxNode, role: Role) -> str | None:
        function, tensors = self._call(node)
        if self.has_folded_batchnorm(node):
            return None
        if _TAKES_WEIGHT_AND_BIAS.match(function):
            return [*tensors, "None", "None", "None"][1 if role == "weight" else 2]
        if function in ("add", "sub", "mul", "div"):
            return next((name for name in tensors if name in self._parameters), None)
        return None

    def weight(self, node: OnnxNode, role: Role, constant: Constant | None) -> OnnxWeight | None:
        """Return the parameter in that role, if any. `constant` is None if the file omits it."""
        argument = self._argument(node, role)
        if argument in self._parameters:
            named = OnnxWeight(self._parameters[argument], True)
            return named.sized_as(constant) if constant else named
        if argument == "None" or constant is None:
            return None
        is_folded = self.lists_parameters and self.has_folded_batchnorm(node)
        if constant.learned is False and not is_folded:
            return None
        is_kernel = role == "weight" and node.op in KERNEL_OPS
        return self.stored_weight(node, constant, is_kernel=is_kernel)

    def stored_weight(self, node: OnnxNode, constant: Constant, *, is_kernel: bool) -> OnnxWeight:
        if constant.parts:
            self.note_use(constant)
        weight = self._identity(node, constant, is_kernel).sized_as(constant)
        if self.is_torchscript and self._may_be_buffer(node, constant):
            weight = weight._replace(checksum=self._checksum(constant))
        sizes = [size for _, size in constant.parts]
        # Keras writes a batch norm as arithmetic, and the statistics in it do not count.
        if self.is_from_keras and set(sizes) <= {weight.size}:
            return weight
        is_whole = sum(sizes) in (0, weight.size)
        formula = constant.formula or ("" if is_whole else "a part or a repeat")
        return weight._replace(formula=formula, products=constant.products)

    def _may_be_buffer(self, node: OnnxNode, constant: Constant) -> bool:
        """A tensor may be a buffer unless it is named like a weight or is a layer's kernel."""
        if self.has_own_name(constant):
            return not _WEIGHT_NAME.search(constant.name)
        scope = self._scopes.get(node, "")
        is_layer = bool(scope) and scope not in self._parents
        return not (is_layer and (takes_weights(node) or node.op in KERNEL_OPS))

    def _checksum(self, constant: Constant) -> str:
        names = {constant.root, *dict(constant.parts)} & self.graph.tensors.keys()
        arrays = (self.graph.with_values(name, self.graph.tensors[name]) for name in names)
        return " ".join(sorted(map(digest, arrays)))

    def note_use(self, constant: Constant) -> None:
        if constant.unread:
            self.unread.add(constant.unread)

    def has_own_name(self, constant: Constant) -> bool:
        """Return whether the tensor still has its name from the PyTorch model."""
        return self.is_torchscript and not _MADE_UP_NAME.match(constant.name)

    def _identity(self, node: OnnxNode, constant: Constant, is_kernel: bool) -> OnnxWeight:
        # Fresh norms and biases are all alike, so exporters merge them; kernels start out random.
        is_varied = constant.uniform is None
        if self.lists_parameters and not is_kernel:
            return OnnxWeight(f"{self._scopes.get(node)} {constant.root}", is_varied)
        is_varied &= is_kernel or has_values(constant.array)
        if not self.is_torchscript:
            return OnnxWeight(constant.root, is_varied)
        if self.has_own_name(constant):
            return OnnxWeight(constant.name, True)
        # Each call of a module gets its own copy of a folded tensor, and a numbered scope:
        # `/norm_1/Mul` repeats `/norm/Mul`.
        first_call = re.sub(r"_\d+(?=/[^/]*$)", "", node.name)
        call = first_call if is_varied or first_call in self._node_names else node.name
        return OnnxWeight(f"{call.rpartition('/')[0] if is_varied else call} {constant.root}", True)

    def classes(self) -> dict[str, str]:
        """Return each module's class by its dotted name, where PyTorch's exporter noted it."""
        found = {}
        for node in self.graph.nodes:
            names, classes = (
                re.findall("'(.*?)'", node.metadata.get(f"pkg.torch.onnx.{key}", ""))[:-1]
                for key in ("name_scopes", "class_hierarchy")
            )
            for name, path in zip(names, classes, strict=False):
                found[name] = path.rpartition(".")[2]
        return found

    def _scope(self, node: OnnxNode) -> str:
        weights = node.inputs[1:] if node.op in WEIGHT_LAYERS else []
        is_named = weights and weights[0].endswith(".weight")
        if is_named and (self.has_folded_batchnorm(node) or "/" not in node.name):
            return weights[0].removesuffix(".weight")[:500]
        if scopes := re.findall("'(.*?)'", node.metadata.get("pkg.torch.onnx.name_scopes", "")):
            return str(["", *scopes][-2][:500]) if scopes[0] == "" else ""
        if not self.is_torchscript:
            path = next((name for name in (*weights, node.name) if "/" in name), "")
            parts = path[:500].strip("/").split("/")[:-1]
            inner = takewhile(lambda part: not _INNER_STEP.match(part), parts[2:])
            return ".".join([*parts[:2], *inner])
        modules: list[str] = []
        for part in filter(None, node.name[:500].split("/")[:-1]):
            # A numbered child repeats its parent's name: /layer1/layer1.0/conv1.
            if modules and part.startswith(re.sub(r"_\d+$", "", modules[-1]) + "."):
                modules.pop()
            modules.append(part)
        return ".".join(modules)

    def names(self, node: OnnxNode, kind: str) -> tuple[str, str]:
        """Return a name for the node's main row, and one for an extra row beside it."""
        scope = self._scopes.get(node, "").strip()
        if not scope:
            return kind, kind
        if self._scopes[node] in self._parents:
            return f"{scope}.{kind}", f"{scope}.{kind}"
        return scope, f"{scope}_{kind}"


_KEPT_KEYS = ("name", "from", "output_dtype")
_FORM = ("type", "filters", "units", "kernel", "axis", "shape")


class WeightCounter:
    """Assigns each stored tensor to one row, so that none is counted twice or left out."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.weights: dict[str, dict[str, OnnxWeight]] = {}
        """This holds each row's weights by their roles."""
        self._users: dict[str, str] = {}
        """This maps the key of a weight, or of a part of one, to the first row that uses it."""
        self._in_custom_rows: set[str] = set()
        self._products: set[tuple[str, int]] = set()

    def count_rows(self) -> None:
        """Count every use of a weight, unless the file shows that two uses are one parameter."""
        for row, weights in self.weights.items():
            keys = self.builder.layers[row]
            form = str([keys.get(key) for key in _FORM])
            owner = self.builder.owners.claim(row, [(form, *sorted(weights.items()))])
            is_repeat = owner != row and any(weight.is_unique for weight in weights.values())
            if keys["type"] == "custom" or any(weight.formula for weight in weights.values()):
                self._count_as_custom(row, weights)
            elif is_repeat and self.builder.layers[owner]["type"] != "custom":
                keys["shares"] = owner
            elif any(map(self._is_counted, weights.values())):
                self._count_as_custom(row, weights)
            self._write_types(row, weights)
            for weight in weights.values():
                self._note_user(row, weight)

    def checksums(self) -> dict[str, str]:
        """Return a checksum for each row that may hold buffers, which a group norm never does."""
        return {
            row: checksum
            for row, weights in self.weights.items()
            if (checksum := "".join(weights[role].checksum for role in sorted(weights)))
            and self.builder.layers[row]["type"] != "groupnorm"
        }

    def count_without_rows(self, weights: Iterable[OnnxWeight]) -> None:
        """Count the weights of the nodes that got no rows. Call this after `count_rows`."""
        sizes = Counter[str]()
        for weight in weights:
            sizes[weight.dtype or self.builder.dtype] += self._count("", weight, weight.size)[0]
            self._note_user("", weight)
        for dtype, size in (+sizes).items():
            self.builder.count_as_unused(dtype, size)

    def _note_user(self, row: str, weight: OnnxWeight) -> None:
        for key in (weight.key, *dict(weight.parts)):
            self._users.setdefault(key, row)

    def _count(self, row: str, weight: OnnxWeight, size: int) -> tuple[int, list[str]]:
        """Return how many of its numbers are still uncounted, and the rows that have the rest."""
        if not weight.formula:
            owner = self._users.get(weight.key, "an earlier row")
            return (0, [owner]) if self._is_counted(weight) else (size, [])
        parts = dict(weight.parts)
        owners = [self._users[key] for key in parts if key in self._users]
        new = {key: row for key in parts if key not in self._users}
        self._users |= new
        self._in_custom_rows.update(parts)
        return sum(parts[key] for key in new), owners

    def _is_counted(self, weight: OnnxWeight) -> bool:
        is_used = weight.is_unique and weight.key in self._users
        return is_used or not self._in_custom_rows.isdisjoint(dict(weight.parts))

    def _write_types(self, row: str, weights: Mapping[str, OnnxWeight]) -> None:
        keys = self.builder.layers[row]
        usual = self.builder.dtype
        main = max(weights, key=lambda role: (role == "weight", weights[role].size))
        if (dtype := weights[main].dtype or usual) != usual:
            keys["dtype"] = dtype
        if others := [each for each in weights.values() if (each.dtype or usual) != dtype]:
            keys["bias_dtype"] = others[0].dtype or usual

    def _count_as_custom(self, row: str, weights: Mapping[str, OnnxWeight]) -> None:
        """Turn the row into a `custom` row that counts only tensors that no earlier row has."""
        keys = self.builder.layers[row]
        sizes = Counter[str]() if keys["type"] == "custom" else self._as_custom(row)
        counted, remarks = Counter[str](), [keys.get("arguments")]
        for role, weight in weights.items():
            counted[role], owners = self._count(row, weight, sizes[role] or weight.size)
            remarks += (f"{role} tied to {owner}" for owner in owners)
            if keys["macs"] != "unknown":
                keys["macs"] += sum(macs for _, macs in weight.products - self._products)
            self._products |= weight.products
            remarks.append(weight.formula and f"{role}={weight.formula}")
        # A custom row has two types of tensor at most: that of its biases, and the rest's.
        main = max(weights.values(), key=lambda weight: weight.size)
        biases = [role for role in weights if role == "bias" or weights[role].dtype != main.dtype]
        figures = {
            "params": counted.total(),
            "biases": sum(counted[role] for role in biases),
            "arguments": ", ".join(filter(None, remarks)),
        }
        keys.update({key: value for key, value in figures.items() if value})

    def _as_custom(self, row: str) -> Counter[str]:
        """Make the row `custom` with the same shape and MACs, and return its tensors' sizes."""
        keys, layer = self.builder.layers[row], self.builder.layer(row)
        arriving = self.builder.arriving[row]
        shapes = arriving or [Shape(())]
        sizes = Counter[str]()
        for tensor in layer.parameters(*shapes):
            sizes[tensor.role] += Shape(tensor.shape).size
        settings = {key: keys.pop(key) for key in list(keys) if key not in _KEPT_KEYS}
        kind = settings.pop("type")
        keys.update(
            type="custom",
            **custom_keys(kind, arriving, layer.output_shape(*shapes).axes),
            macs=layer.macs(*shapes),
            arguments=", ".join(f"{key}={value}" for key, value in settings.items()),
        )
        return sizes
