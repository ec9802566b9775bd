"""Exports a Keras application, with random weights, as a frozen graph and as a SavedModel."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from ..exported import Exported, Request, check_sensitivity, relative_error

CALIBRATION_BATCH = 4


def draw(model: Any, batch: int, random: np.random.Generator) -> NDArray[np.float32]:
    """Returns pictures of coloured patches. Pure noise would average out to the same features every time."""
    _, height, width, channels = model.input_shape
    patches = tf.image.resize(random.uniform(0, 255, (batch, 3, 3, channels)), (height, width)).numpy()
    return np.asarray(patches + random.normal(0, 20, patches.shape), np.float32)


def randomise(model: Any, random: np.random.Generator) -> None:
    """Varies biases and batch norms. As initialised they have no effect, which would hide mistakes in either."""
    for weight in model.weights:
        if weight.name in ("bias", "beta"):
            weight.assign(random.normal(0.3 if weight.name == "beta" else 0.0, 0.1, weight.shape))
        elif weight.name == "gamma" or "layer_scale" in weight.path:
            weight.assign(random.uniform(0.3, 0.6, weight.shape))
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(draw(model, CALIBRATION_BATCH, random), training=True)


def build(name: str, random: np.random.Generator, **options: Any) -> Any:
    application = getattr(keras.applications, name)
    # A softmax over random logits is nearly flat, so the logits themselves are compared.
    options |= {"weights": None, "classifier_activation": None}
    model = application(**options)
    if None in model.input_shape[1:] and "input_shape" in inspect.signature(application).parameters:
        model = application(**options, input_shape=(224, 224, 3))
    randomise(model, random)
    return model


def write_frozen(model: Any, path: Path) -> None:
    function = tf.function(lambda image: model(image, training=False), autograph=False)
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(tf.TensorSpec(model.input_shape)))
    path.write_bytes(frozen.graph.as_graph_def().SerializeToString())


def write_saved_model(model: Any, path: Path) -> None:
    model.export(str(path), verbose=False)


FORMATS = {"graphdef": ("frozen.pb", write_frozen), "saved-model": ("saved_model", write_saved_model)}


def export(request: Request) -> Exported:
    if request.device != "cpu":
        raise ValueError("Keras's own errors in tf32 and f16 are not measured, so compare its models on the CPU")
    warnings.simplefilter("ignore")
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    model = build(request.name.partition(":")[2], random)
    image = draw(model, request.batch, random)
    expected = [model(image).numpy()]

    exported = Exported.read(request.folder)
    # Files from an earlier export are kept only if they give the same outputs as this model.
    if not exported.samples or relative_error(expected, exported.expected(0)) > 1e-5:
        check_sensitivity(expected, [model(draw(model, request.batch, random)).numpy()])
        # No allowance is made for TensorFlow's own rounding.
        exported = Exported(request.folder, weights="random", own_errors={"f32": 0.0})
        exported.add_sample([image], expected)
    for file_format in exported.lacks(request.formats):
        file_name, write = FORMATS[file_format]
        write(model, request.folder / file_name)
        exported.files[file_format] = file_name
    exported.save()
    return exported
