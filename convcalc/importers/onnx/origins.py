"""What an exporter left about the model behind a file: its modules, and its parameters."""

import re
from itertools import takewhile
from typing import Literal, NamedTuple

from convcalc.importers.onnx.constants import Constant
from convcalc.importers.onnx.graph import Array, OnnxGraph, OnnxNode, is_read

Role = Literal["weight", "bias"]

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = re.compile(r"target=torch\.ops\.\w+\.(\w+)[\w.]*\]\(args = \((.*)\), kwargs")
# These take the samples, a weight and a bias as their first three tensors.
_TAKES_WEIGHT_AND_BIAS = re.compile(r"conv|linear$|.*(?:batch|group|layer|instance)_norm|prelu")
_MADE_UP_NAME = re.compile(r"onnx::|/|\d+$")
# The scopes that TensorFlow opens inside one Keras layer.
_INNER_STEP = re.compile(
    r"[A-Z]|(batchnorm|moments|convolution|depthwise|separable_conv2d|conv\dd_transpose|resize)$"
)
WEIGHT_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Weight(NamedTuple):
    """Which parameter a tensor stands for."""

    key: str
    is_telling: bool
    """Whether two uses of the key are one parameter, rather than two that were equal."""


class Origins:
    def __init__(self, graph: OnnxGraph) -> None:
        self.graph = graph
        signature = graph.metadata.get(_SIGNATURE, "")
        self.lists_parameters = bool(signature)
        self._parameters = dict(re.findall(r"(?m)^(\w+): PARAMETER target='(.*)'", signature))
        self._targets = set(self._parameters.values())
        self.is_torchscript = graph.is_from_pytorch and any(
            node.name.startswith("/") for node in graph.nodes
        )
        self._scopes = {node: self._scope(node) for node in graph.nodes}
        roots = {scope.partition(".")[0] for scope in self._scopes.values() if scope}
        if len(roots) == 1 and not graph.is_from_pytorch and "." in "".join(self._scopes.values()):
            # Keras puts everything under the model's name.
            self._scopes = {node: scope.partition(".")[2] for node, scope in self._scopes.items()}
        self._parents = {
            scope[: dot.start()]
            for scope in set(self._scopes.values())
            for dot in re.finditer(r"\.", scope)
        }

    def stored(self, name: str, array: Array) -> Constant:
        learned: bool | None = None
        root = name
        if array.dtype.kind == "b" or array.dtype == "int64":
            learned = False
        elif self.lists_parameters:
            notes = self.graph.tensor_metadata.get(name, {})
            sources = re.findall("'(.*?)'", notes.get("pkg.onnxscript.optimizer.folded_from", ""))
            parameters = self._targets.intersection([name, *sources])
            learned = bool(parameters)
            for source in parameters:
                if source in self.graph.tensors and self.graph.tensors[source].size == array.size:
                    root = source
        elif self.is_torchscript and name.startswith("/"):
            learned = False
        elif self.is_torchscript and array.size == 1:
            learned = bool(array.ndim or not _MADE_UP_NAME.match(name))
        return Constant(array, name, root, learned)

    def literal(self, name: str, array: Array) -> Constant:
        """The value of a Constant node, where PyTorch never puts a parameter."""
        return (
            Constant(array, name, name) if self.graph.is_from_pytorch else self.stored(name, array)
        )

    def _call(self, node: OnnxNode) -> tuple[str, list[str]]:
        """The PyTorch function that the node came from, and its tensor arguments."""
        found = _CALL.search(node.metadata.get("pkg.torch.onnx.fx_node", "")[:2000])
        return (found[1], re.findall(r"(?<=%)\w+|None", found[2])) if found else ("", [])

    def has_folded_batchnorm(self, node: OnnxNode) -> bool:
        """Whether a batch norm is, or may be, folded into this node's weights."""
        if node.op not in WEIGHT_LAYERS:
            return False
        if self.lists_parameters:
            return "batch_norm" in self.function(node)
        if self.is_torchscript:
            return node.op == "Conv" and any(map(_MADE_UP_NAME.match, node.inputs[1:2]))
        return True

    def function(self, node: OnnxNode) -> str:
        return self._call(node)[0]

    def lacks(self, node: OnnxNode, role: Role) -> bool:
        """Whether the model had no such tensor, and the exporter made up ones or zeros."""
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

    def weight(self, node: OnnxNode, role: Role, constant: Constant | None) -> Weight | None:
        """None for fixed numbers. Without a constant: a parameter that the exporter dropped."""
        argument = self._argument(node, role)
        if argument in self._parameters:
            return Weight(self._parameters[argument], True)
        if argument == "None" or constant is None:
            return None
        if constant.learned is False and not (
            self.lists_parameters and self.has_folded_batchnorm(node)
        ):
            return None
        # Fresh norms and biases are all alike, so exporters merge them; kernels start out random.
        is_kernel = role == "weight" and node.op in WEIGHT_LAYERS
        is_varied = constant.uniform is None
        if self.lists_parameters and not is_kernel:
            return Weight(f"{self._scopes.get(node)} {constant.root}", is_varied)
        is_varied &= is_kernel or is_read(constant.array)
        if not self.is_torchscript:
            return Weight(constant.root, is_varied)
        if not _MADE_UP_NAME.match(constant.name):
            return Weight(constant.name, True)
        # Each call of a module gets its own copy of a folded tensor, and a numbered scope.
        module = re.sub(r"_\d+(?=\.|$)", "", self._scopes.get(node, ""))
        return Weight(f"{module} {constant.root}", is_varied)

    def _scope(self, node: OnnxNode) -> str:
        weights = node.inputs[1:] if node.op in WEIGHT_LAYERS else []
        for name in weights[:1]:
            if name.endswith(".weight") and (
                self.has_folded_batchnorm(node) or "/" not in node.name
            ):
                return name.removesuffix(".weight")[:500]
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
        """What to call the node's own row, and a row beside it."""
        scope = self._scopes.get(node, "").strip()
        if not scope:
            return kind, kind
        if self._scopes[node] in self._parents:
            return f"{scope}.{kind}", f"{scope}.{kind}"
        return scope, f"{scope}_{kind}"
