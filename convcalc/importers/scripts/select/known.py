"""The library calls whose effect is known. Any other may change whatever it is given."""

import re
import sys

from convcalc.importers import KERAS_PACKAGES


def _names(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


_KERAS = rf"({'|'.join(KERAS_PACKAGES)})\.(\w+\.)*"

# These match a whole dotted name, such as `torch.nn.Conv2d`.

MODELS = _names(rf"""
    torch\.nn\.(\w+\.)*(Sequential|Transformer\w*) torch\.hub\.load timm\.(\w+\.)*create_model
    torchvision\.models\.(?!.*(Weights|weights|list_models)).* .*Model\w*\.from_(pretrained|config)
    {_KERAS}(Sequential|Model|clone_model|load_model|model_from_json|applications\.(\w+\.)*[A-Z]\w*)
""")
LAYERS = _names(rf"""
    {MODELS.pattern} torch\.nn\.(\w+\.)*(?!\w*Loss)[A-Z]\w* .*LightningModule
    torchvision\.ops\.(\w+\.)*[A-Z]\w* {_KERAS}(Input|layers\.[\w.]+)
""")
COMPILERS = _names(r"tensorflow\.function numba\..*")
"""These decorators only make a function faster."""
PLAIN = _names(r"""
    builtins\.(?!(print|input|open|exit|quit|help|breakpoint)$).* os\.(getenv|environ.*|path\.join)
    (argparse|collections|contextlib|copy|dataclasses|enum|functools|itertools|math|operator)\b.*
    (random|re|types|typing)\b.* torch\.(device|no_grad|[\w.]+\.is_available)
""")
"""These take no time and touch no file."""
_SHOWING = _names(r"""
    (matplotlib pylab seaborn plotly IPython tqdm rich logging loguru warnings wandb mlflow neptune
    comet_ml tensorboardX visdom livelossplot jovian google torchsummary torchinfo torchviz thop
    captum shap lime pytorch_grad_cam torchcam torchview torchstat fvcore gradio tensorflowjs
    streamlit ptflops visualkeras torchmetrics)\b.*
""")
_READING = {"torch", "torchvision", "numpy", "scipy", "pandas", "sklearn", "skimage", "PIL", "cv2"}
_READING |= {"yaml", "albumentations", "imutils", "imageio", "joblib", "poutyne"}
_READING |= {*KERAS_PACKAGES, *sys.stdlib_module_names}
CHANGES_ARGUMENT = _names(r"""
    torch\.(nn\.utils\.(?!clip_grad|rnn|parameters_to|vector_to)|ao\.|quantization\.).*
    torch\.(\w+\.)*((?<!init\.)(?!clip_grad)\w+_|convert_\w+) builtins\.(setattr|delattr|next)
    numpy\.(copyto|put\w*|place|fill_diagonal|.*\.at) .*\.shuffle
    heapq\..* bisect\.insort\w* operator\.(i[a-z]+(?<!itemgetter)|[sd]e[tl]item)
""")
"""These are the exceptions in the packages that otherwise only read."""
_GIVES_NUMBER = r"builtins\.(len|int|float|str|sum|round|range)$"
HOLDS_ARGUMENTS = _names(f"(?!{_GIVES_NUMBER})({PLAIN.pattern}) {LAYERS.pattern}")
SETTINGS = _names(r".*\.set_(default_d?type|image_\w+|floatx|\w*policy) builtins\.(globals|exec)")
"""These may change any model that is made after them."""
SEARCH_PATHS = _names(r"os\.chdir sys\.path\.\w+ site\.addsitedir")
ALWAYS_NEEDED = _names(rf"""
    (?!torch.*(Softmax|Sigmoid))({LAYERS.pattern}) {SEARCH_PATHS.pattern}
    .*\.(get_custom_objects|clear_session)
""")
LOADS = _names(r"torch\.(jit\.)?load .*\.(load_model|model_from_json) load_from_checkpoint")
ADDS_NOTHING = _names(r"""
    torchvision\.transforms torchmetrics Loss \.Random \.(Rescaling|Resizing|CenterCrop|Softmax)\b
    \.(InputLayer|Sequential)\b
""")
"""Layers of such a class make no model, and no other model of the one that they join."""

# These match the last name alone, be it a function's or a method's.

TAKES_LAYER_CODE = _names(r"register_\w*hook Lambda")
_SHOWS = _names(r"""
    p?print display show imshow plot(_\w+)? log(_\w+)? info debug warning watch \w*summary stat profile
    save(_\w+|fig)? dumps? export to_(json|onnx) add_(scalars?|graph|images?|histogram|text)
    visuali[sz]e\w* get_model_complexity_info make_dot draw_graph
""")
OUTPUT = _names(rf"""
    {_SHOWS.pattern} error \w*_save\w* export\w* i?m?write\w* tofile flush close touch
    to_(csv|pickle|parquet|torchscript|hdf|excel) create_(dataset|group) mkdir makedirs remove unlink
    rmdir rmtree rename replace move copy(file|tree|2)? system run call check_call basicConfig
    addHandler open File \w*Writer \w*Handler \w*Logger
""")
"""A layer's own code can go on without these, if the guard stops one."""
TRAINS = _names(r"""
    backward step zero_grad fit\w* adapt (train|test)_(on_batch|step|model|loop|\w*epoch) test
    apply_gradients minimize gradient (evaluate|predict)(_\w+)? validate unscale_ clip_grad\w+ compile
    get_\w*schedule\w* \w*(Scheduler|LR) Adam\w* SGD
""")
_SETS_WEIGHTS = r"""
    load_state_dict load_weights set_weights reset_parameters (?!requires_grad|detach|resize|set)[a-z]\w*_
"""
_READS = _names(r"""
    item tolist numpy detach clone size dim numel nelement element_size count_params sum mean std min
    max abs norm pow eq argm(ax|in) state_dict get_weights get_config forward call reshape astype
    startswith endswith split strip lower upper format join replace count index keys __init__
""")
GIVES_PART = _names(r"""
    (named_)?(parameters|children|modules|buffers) values items copy get(_layer|_submodule|_parameter)?
    to cuda cpu train eval share_memory apply
""")
"""These methods change nothing, and return their object or parts of it."""
CHANGES_WEIGHTS = _names(f"{TRAINS.pattern} {_SETS_WEIGHTS}")
GROWS = _names("append(left)? extend insert add update setdefault sort reverse")
FREEZES = _names("requires_grad_? trainable")
COPIES = _names("deepcopy clone_model AveragedModel")
INPUTS = _names(r"(?i:x|im\w*|input\w*|data|batch)")
ONLY_OF_MODELS = _names("(named_)?parameters compile summary")
DTYPES = _names("dtype float half double")
LOSSES = _names("Loss Criterion")


def only_reads(dotted: str) -> bool:
    """Return whether a name is from a package whose functions mostly leave their arguments alone."""
    return dotted.partition(".")[0] in _READING or bool(_SHOWING.fullmatch(dotted))


def is_passed_over(name: str) -> bool:
    """Return whether a call shows, saves, trains or loads weights."""
    return bool(_SHOWS.fullmatch(name) or CHANGES_WEIGHTS.fullmatch(name))


def leaves_layers_alone(name: str) -> bool:
    return is_passed_over(name) or bool(_READS.fullmatch(name) or GIVES_PART.fullmatch(name))
