"""PyTorch, Keras and ONNX models, translated into Documents so that the engine counts them."""
