"""What library calls do to the objects that they are given, as far as their names tell."""

import re
import sys


def _names(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()), re.IGNORECASE)


OUTPUT = _names(r"""
    p?print\w* display show\w* imshow plot\w* log\w* info debug warn\w* error watch
    _?save\w* \w+_save\w* dump\w* export\w* i?m?write\w* tofile flush close touch
    to_(csv|json|pickle|parquet|onnx|torchscript|hdf|excel) add_(scalars?|graph|images?|histogram|text)
    create_(dataset|group) mkdir makedirs remove unlink rmdir rmtree rename replace move copy(file|tree|2)?
    system run call check_call basicConfig addHandler
""")
"""They only put something out, so the code around them can go on without them."""

OPENS_OUTPUT = _names(r"open File \w*Writer \w*Handler \w*Logger")

USES_MODEL = _names(r"""
    train\w* eval\w* fit\w* test\w* predict\w* validate\w* forward backward step zero_grad compile
    \w*summar\w+ stat profile\w* get_model_complexity_info count_\w+ make_dot draw_graph visuali[sz]e\w*
    \w*state_dict load_weights load_checkpoint [gs]et_weights reset_parameters share_memory
    \w*optim\w* \w*scheduler Adam\w* SGD RMSprop \w+LR clip_grad\w+ item numpy tolist detach clone
""")
"""They use a model or its values, and leave its layers as they are."""

LEARNS = _names(r"fit\w* train_from_\w+")
"""They leave a model's layers alone, but give a tokenizer or a label encoder its size."""

MOVES = _names("to cuda cpu train eval")
"""They return the model itself."""

DTYPE = re.compile(r"dtype|float|half|double")

CHANGES_CONTAINER = _names("""
    append extend insert add update pop popitem remove clear sort reverse setdefault discard
""")

CHANGES_IN_PLACE = _names(r"""
    requires_grad_ detach_ resize_ half float double bfloat16 type add_\w+ register_\w+ set_\w+ \w*freeze\w*
    fuse\w* reset_classifier resize_token_embeddings merge_\w+ prune\w* build read readline send
""")
"""Methods that change their object even where their result is used."""

GIVES_PART = _names(
    r"(named_)?(parameters|children|modules|buffers) get\w* pop values items setdefault"
)

COLLECTS = _names(
    "list tuple set dict sorted reversed enumerate zip iter filter chain islice OrderedDict"
)
"""What they return holds the elements of their arguments."""

CHANGES_ARGUMENT = re.compile(
    r"torch\.(nn\.utils\.(?!clip_grad|rnn|parameters_to|vector_to)|ao\.|quantization\.)"
    r"|.*\.(convert_\w+|shuffle|heap\w+|insort\w*|setitem)$"
)
"""Library functions, by dotted name, that change what they are given first."""

MAY_GIVE_ARGUMENT = ("torch.compile", "torch.jit.script", "functools.reduce")
"""What they return may be what they are given, or a part of it."""

_KNOWN_LIBRARIES = sys.stdlib_module_names | set(
    "torch torchvision keras tensorflow numpy scipy pandas sklearn matplotlib seaborn tqdm PIL cv2".split()  # noqa: SIM905
)

SETTING = re.compile(
    r".*\.(set_default_dtype|set_image_data_format|set_floatx|set_\w+_policy|set_layer_config|set_image_dim_ordering)$"
)
"""Calls that change how a library builds every later layer."""

ENVIRONMENT = re.compile(r"sys\.(path|argv)\b|os\.chdir$|site\.addsitedir$")
"""They decide what later imports, paths and options mean."""

NO_SETTING = re.compile(r"torch\.backends|sys\.std|matplotlib|pandas")

RANDOM = re.compile(r"(random|numpy\.random)\.(\w+)$")
DRAWS_CHOICE = _names("randint choice permutation shuffle")

VALUES = frozenset({"data", "grad", "shape", "device", "dtype"})
"""Attributes through which a model's layers cannot be reached."""

RUN_BY_FRAMEWORK = re.compile(r"__\w+__|forward|call|build")


def leaves_model_alone(name: str) -> bool:
    return bool(OUTPUT.fullmatch(name) or USES_MODEL.fullmatch(name))


def is_known(function: str) -> bool:
    """Whether `CHANGES_ARGUMENT` tells all about its library."""
    return function.partition(".")[0] in _KNOWN_LIBRARIES
