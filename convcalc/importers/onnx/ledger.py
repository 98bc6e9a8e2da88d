"""Which row counts each stored tensor, so that none is counted twice and none is left out."""

from collections import Counter
from collections.abc import Mapping, Sequence

from convcalc.importers.builder import Builder, custom_keys
from convcalc.importers.onnx.origins import Weight
from convcalc.layers import Shape

_FORM = ("type", "filters", "units", "kernel", "axis", "shape")


class Ledger:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.weights: dict[str, dict[str, Weight]] = {}
        """By row and role."""
        self.arriving: dict[str, Sequence[Shape]] = {}
        self._users: dict[str, str] = {}
        """By the key of a weight or of a part of one, the first row that uses it."""
        self._in_custom_rows: set[str] = set()
        self._products: set[tuple[str, int]] = set()

    def settle(self) -> None:
        """Every use counts, unless the file shows that two uses are one parameter."""
        for row, weights in self.weights.items():
            keys = self.builder.layers[row]
            form = str([keys.get(key) for key in _FORM])
            owner = self.builder.owner(row, [(form, *sorted(weights.items()))])
            is_repeat = owner != row and any(weight.is_unique for weight in weights.values())
            if keys["type"] == "custom" or any(weight.recipe for weight in weights.values()):
                self._count_as_custom(row, weights)
            elif is_repeat and self.builder.layers[owner]["type"] != "custom":
                keys["shares"] = owner
            elif any(map(self._is_counted, weights.values())):
                self._count_as_custom(row, weights)
            self._write_types(row, weights)
            for weight in weights.values():
                for key in (weight.key, *dict(weight.parts)):
                    self._users.setdefault(key, row)

    def _is_counted(self, weight: Weight) -> bool:
        is_used = weight.is_unique and weight.key in self._users
        return is_used or not self._in_custom_rows.isdisjoint(dict(weight.parts))

    def _write_types(self, row: str, weights: Mapping[str, Weight]) -> None:
        keys = self.builder.layers[row]
        usual = self.builder.header.get("dtype", "float32")
        main = max(weights, key=lambda role: (role == "weight", weights[role].size))
        if (dtype := weights[main].dtype or usual) != usual:
            keys["dtype"] = dtype
        if others := [each for each in weights.values() if (each.dtype or usual) != dtype]:
            keys["bias_dtype"] = others[0].dtype or usual

    def _count_as_custom(self, row: str, weights: Mapping[str, Weight]) -> None:
        """Makes it a `custom` row that counts the tensors which no earlier row has."""
        keys, sizes = self.builder.layers[row], Counter[str]()
        if keys["type"] != "custom":
            sizes = self._as_custom(row)
        counted, remarks = Counter[str](), [keys.get("arguments")]
        for role, weight in weights.items():
            parts = (
                dict(weight.parts) if weight.recipe else {weight.key: sizes[role] or weight.size}
            )
            for key, size in parts.items():
                is_counted = key in self._users if weight.recipe else self._is_counted(weight)
                if is_counted:
                    remarks.append(f"{role} tied to {self._users.get(key, 'an earlier row')}")
                else:
                    counted[role] += size
                if weight.recipe:
                    self._in_custom_rows.add(key)
                    self._users.setdefault(key, row)
            if keys["macs"] != "unknown":
                keys["macs"] += sum(macs for _, macs in weight.products - self._products)
            self._products |= weight.products
            remarks.append(weight.recipe and f"{role}={weight.recipe}")
        # A custom row has two types of tensor at most: that of its biases, and the rest's.
        main = max(weights.values(), key=lambda weight: weight.size)
        is_apart = (
            role for role, each in weights.items() if role == "bias" or each.dtype != main.dtype
        )
        figures = {
            "params": counted.total(),
            "biases": sum(counted[role] for role in is_apart),
            "arguments": ", ".join(filter(None, remarks)),
        }
        keys.update({key: value for key, value in figures.items() if value})

    def _as_custom(self, row: str) -> Counter[str]:
        """Keeps the layer's shape and MACs. Gives the size of its tensors, by role."""
        keys, layer, arriving = (
            self.builder.layers[row],
            self.builder.layer(row),
            self.arriving[row],
        )
        shapes = arriving or [Shape(())]
        sizes = Counter[str]()
        for tensor in layer.parameters(*shapes):
            sizes[tensor.role] += Shape(tensor.shape).size
        settings = {key: keys.pop(key) for key in list(keys) if key not in ("name", "from")}
        kind = settings.pop("type")
        keys.update(
            type="custom",
            **custom_keys(kind, arriving, layer.output_shape(*shapes).axes),
            macs=layer.macs(*shapes),
            arguments=", ".join(f"{key}={value}" for key, value in settings.items()),
        )
        return sizes
