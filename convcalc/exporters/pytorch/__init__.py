"""The writer of a network as a PyTorch module."""

from convcalc.core.engine.analysis import Analysis
from convcalc.core.layers.facts import TRANSPOSED
from convcalc.exporters import code
from convcalc.exporters.blocks import Part
from convcalc.exporters.code import Brackets, Code, Infix, Keyword, call, join, line, one_line
from convcalc.exporters.pytorch.layers import BUFFER, PyTorch
from convcalc.exporters.translator import CodeStep
from convcalc.exporters.writer import Body, Lines, Writer

# nn.Module and nn.Sequential have these already. None of our names starts with `_`.
_MODULE_ATTRIBUTES = """
    T_destination add_module append apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extend extra_repr float forward get_buffer get_extra_state
    get_parameter get_submodule half insert ipu load_state_dict modules mtia named_buffers
    named_children named_modules named_parameters parameters pop register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook set_extra_state set_submodule
    share_memory state_dict to to_empty train training type xpu zero_grad
"""
_RESERVED_MEMBERS = code.KEYWORDS.union(_MODULE_ATTRIBUTES.split())

_HELPERS = {
    "starting_from": '''
def starting_from(module, **tensors):
    """The module, with these values in place of random ones."""
    for name, values in tensors.items():
        setattr(module, name, nn.Parameter(torch.tensor(values)))
    return module
''',
    "frozen": '''
def frozen(module):
    """The module, with weights that training leaves alone."""
    return module.requires_grad_(False)
''',
    "tied": '''
def tied(module, owner):
    """The module, with the owner's tensors in place of its own."""
    for name, tensor in owner.state_dict(keep_vars=True).items():
        setattr(module, name, tensor)
    return module
''',
    "later_steps": '''
def later_steps(queries, keys, x):
    """A mask of the keys that come after each query."""
    return torch.ones(queries, keys, dtype=torch.bool, device=x.device).triu(1)
''',
    "Attention": '''
class Attention(nn.Module):
    """nn.MultiheadAttention has one width for all four projections; these have their own."""

    def __init__(self, heads, projections, dropout=0.0, bias=True, causal=False):
        super().__init__()
        self.heads, self.dropout, self.causal = heads, dropout, causal
        linears = (nn.Linear(*sizes, bias=bias) for sizes in projections)
        self.query, self.key, self.value, self.output = linears

    def forward(self, query, key, value):
        projected = self.query(query), self.key(key), self.value(value)
        by_head = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in projected)
        x = F.scaled_dot_product_attention(
            *by_head, dropout_p=self.dropout * self.training, is_causal=self.causal
        )
        return self.output(x.transpose(1, 2).flatten(2))
''',
}


def pytorch_module(analysis: Analysis) -> str:
    return _PyTorchWriter(analysis).write()


class _PyTorchWriter(Writer):
    translator = PyTorch
    globals = frozenset({"torch", "nn", "F", "OrderedDict", "CLASSES", "build"})
    helpers = _HELPERS
    block_name = staticmethod(code.class_name)
    imports = {
        r"\btorch\.": "import torch",
        r"\bF\.": "import torch.nn.functional as F",
        r"\bnn\.": "from torch import nn",
    }

    def write(self) -> str:
        if members := self._sequence():
            model = call("nn.Sequential", Brackets("OrderedDict", tuple(members), is_tall=True))
            return self.module([], model, "from collections import OrderedDict")
        body, name = self.body(None), self.names.claim(code.class_name(self.network.name))
        self.definitions.append(code.source(self.definition(name, [], body, self.text(body))))
        return self.module([], call(name))

    def _sequence(self) -> list[Code]:
        """Return the members of an nn.Sequential, or none if the network cannot be one."""
        steps = (s for part in self.parts if not part.children for s in self.steps[part.rows[0]])
        if not self.is_chain() or any(step.function and not step.layer for step in steps):
            return []
        body = self.new_body(None)
        members: list[Code] = []
        for part in self.parts[1:]:
            name = body.name_of(part)
            if part.children:
                members.append(Keyword(body.member(name), self._as_module(part)))
            for step in [] if part.children else self.steps[part.rows[0]]:
                members += step.comments
                if step.layer:
                    members.append(Keyword(body.member(name, step.suffix), step.layer))
        return members if any(isinstance(member, Keyword) for member in members) else []

    def reserved_members(self, use: Part | None) -> frozenset[str]:
        return _RESERVED_MEMBERS

    def can_loop(self, step: CodeStep) -> bool:
        return step.layer is not None

    def text(self, body: Body) -> Lines:
        forward = code.def_line("forward", "self", *body.inputs.values())
        setup = _constructor_body(body.setup) if body.setup else []
        return [*setup, forward, *code.indented(body.ending("return ", "()"))]

    def definition(self, name: str, parameters: list[Code], body: Body, text: Lines) -> Lines:
        if parameters and not body.setup:
            text = _constructor_body([]) + text
        if parameters or body.setup:
            text = [code.def_line("__init__", "self", *parameters), *text]
        return [line(f"class {name}(nn.Module):"), *code.indented(text)]

    def _store(self, body: Body, name: str, made: Code) -> str:
        is_buffer = isinstance(made, Brackets) and made.head == BUFFER
        registered = call("self.register_buffer", code.literal(name), made)
        body.setup.append(line(registered) if is_buffer else line(f"self.{name} = ", made))
        return f"self.{name}"

    def stored(self, body: Body, row: int, name: str, step: CodeStep, made: Code) -> str:
        if owned := self.shared_step(body, row, step):
            if one_line(owned[1]) == one_line(made):
                return owned[0]
            rows = self.layers.rows
            layer, owner = (rows[at].one_frame.layer for at in (row, self.plan.owners[row]))
            regroups = getattr(layer, "groups", 1) != getattr(owner, "groups", 1)
            if step.tensor or (layer.family is TRANSPOSED and regroups):
                raise self.cannot_share(row, "PyTorch would hold them in another shape")
            made = call(self.layers.helper("tied"), made, owned[0])
        member = self._store(body, body.member(name, step.suffix), made)
        body.reused[row, step.suffix] = member, made
        return member

    def write_use(self, body: Body, part: Part, inputs: list[Code], target: str) -> None:
        member = self._store(body, body.member(body.name_of(part)), self._as_module(part))
        body.assign(target, call(member, *inputs))

    def _as_module(self, part: Part) -> Code:
        """Return a use of a block, or a repeat, as one module."""
        if not part.is_repeat:
            return self.calls[part]
        modules = [self._modules(child) for child in part.children]
        items: list[Code] = []
        texts = [" ".join(map(one_line, each)) for each in modules]
        # A few layers read better listed than in a Sequential within a Sequential.
        for first, numbers in self.runs(part, texts, 2 if len(modules[0]) == 1 else 4):
            if numbers is None:
                items += modules[first]
            else:
                one, *more = modules[first]
                module = call("nn.Sequential", one, *more) if more else one
                items.append(Brackets("*", (Infix((module, join("for _ in ", numbers))),), "[]"))
        return call("nn.Sequential", *items)

    def _modules(self, part: Part) -> list[Brackets]:
        if part.block:
            return [self.calls[part]]
        return [step.layer for step in self.steps[part.rows[0]] if step.layer]


def _constructor_body(statements: Lines) -> Lines:
    """Return the lines of `__init__`, and an empty one that the class will not indent."""
    return [*code.indented([line("super().__init__()"), *statements]), line("", depth=-1)]
