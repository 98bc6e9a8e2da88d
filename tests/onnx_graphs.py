"""ONNX graphs made node by node, for the tests in frameworks/."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper


def node(op, inputs="x", output="y", **attributes):
    return helper.make_node(op, inputs.split(","), output.split(","), **attributes)


def ones(*shape):
    return np.ones(shape, "float32")


def ints(*values):
    return np.array(values, "int64")


def model(nodes, shape, opset=19, **tensors):
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", *shape])],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(array, name) for name, array in tensors.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


@pytest.fixture
def save(tmp_path):
    def write(made):
        path = tmp_path / "net.onnx"
        path.write_bytes(made if isinstance(made, bytes) else made.SerializeToString())
        return path

    return write


def runtime_shape(made, shape):
    """None where onnxruntime refuses."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(made.SerializeToString(), options)
        return session.run(None, {"x": ones(1, *shape)})[0].shape[1:]
    except Exception:
        return None


def refusal(cli, path, *options):
    ran = cli("table", path, "--json", *options)
    assert ran.code == 1
    assert ran.json["totals"] is None
    (error,) = ran.errors
    return error["code"], error["message"]
